import pytest
import torch

from offroad.ops.snake_conv import reference, snake_conv
from offroad.ops.snake_conv.call import Call


def arguments(rows=1, samples=9, channels=64, taps=3, dilation=1, left=1):
    x, residual = torch.randn(2, rows, samples, channels) * 3
    alpha, gain, bias = torch.randn(3, channels)
    weight = torch.randn(channels, channels, taps) / channels**0.5
    names = ["x", "alpha", "gain", "weight", "bias", "residual", "dilation", "left"]
    return dict(zip(names, (x, alpha, gain, weight, bias, residual, dilation, left), strict=True))


def assert_right(call):
    got, want = snake_conv(**call), reference.run(Call(**call))[0]
    assert got.shape == want.shape
    assert (got - want).norm() < 3e-6 * want.norm() and (got - want).abs().max() < 1e-5 * want.abs().max()


@pytest.mark.parametrize(
    "sizes",  # rows, samples, channels, taps, dilation, left
    [
        (1, 1, 64, 1, 1, 0), (1, 2, 64, 11, 5, 25), (2, 37, 64, 3, 1, 1), (1, 501, 64, 7, 1, 6),
        (2, 743, 64, 4, 3, 0), (1, 61, 128, 11, 5, 50), (1, 30, 192, 8, 2, 7), (1, 24, 64, 5, 40, 80),
        (1, 70, 96, 7, 3, 18), (2, 9, 32, 1, 1, 0), (1, 33, 160, 7, 9, 54),
    ],
    ids=str,
)  # fmt: skip
def test_matches_float64(sizes, backend, calls):
    call = arguments(*sizes)
    assert_right(call)
    assert_right(call | {"bias": None, "residual": None, "x": call["x"].mT.contiguous().mT})
    assert calls() == {("snake_conv", backend): 2}


def test_one_sample_that_came_channels_first(backend):
    assert_right(arguments(samples=1) | {"x": torch.randn(1, 64, 1).mT})


@pytest.mark.parametrize("scale", [1e-4, 1e3, 1e12])
def test_inputs_of_any_size(scale, backend):
    call = arguments()
    assert_right(call | {"x": call["x"] * scale})


def test_nan_shows_and_stays_in_its_row(backend):
    call = arguments(rows=2)
    call["x"][0, -1, 5] = torch.nan
    got = snake_conv(**call)
    assert got[0, -2:].isnan().all() and got[1].isfinite().all()


@pytest.mark.parametrize(
    "bad",
    [
        {"left": -1}, {"left": 3}, {"dilation": 0}, {"alpha": torch.ones(63)}, {"bias": torch.ones(64).half()},
        {"weight": torch.ones(128, 64, 3)}, {"residual": torch.ones(1, 8, 64)}, {"x": torch.ones(1, 9, 24)},
    ],
    ids=lambda bad: next(iter(bad)),
)  # fmt: skip
def test_bad_input_is_named(bad, backend):
    with pytest.raises(ValueError, match=f"^{next(iter(bad))} must"):
        snake_conv(**arguments() | bad)
