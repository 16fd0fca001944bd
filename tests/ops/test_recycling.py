"""Large results reuse the memory of earlier ones, but only once nothing can see it."""

import pytest
import torch

from offroad.ops import _recycling
from offroad.ops.norm import norm

pytestmark = pytest.mark.kernel


@pytest.fixture
def result(monkeypatch):
    monkeypatch.setattr(_recycling, "_kept", [])
    x = torch.randn(1100, 1000)
    return lambda sign=1: norm(sign * x)[0]


def test_a_dropped_result_is_reused(result):
    first = result()
    address, want = first.data_ptr(), -first
    del first
    again = result(-1)
    assert again.data_ptr() == address and len(_recycling._kept) == 1 and torch.equal(again, want)
    assert again.resize_(2000, 1000).shape == (2000, 1000)


@pytest.mark.parametrize(
    ("hold", "read"),
    [
        (lambda y: y, lambda y: y),
        (lambda y: y[:, :].detach(), lambda y: y),
        (lambda y: y.numpy(), torch.from_numpy),
        (lambda y: y.untyped_storage(), lambda storage: torch.empty(0).set_(storage).view(1100, 1000)),
        (torch.utils.dlpack.to_dlpack, torch.from_dlpack),
        (lambda y: torch.ones(1, requires_grad=True) * y, lambda z: z.grad_fn._saved_other),
    ],
    ids=["tensor", "view", "numpy", "storage", "dlpack", "autograd"],
)
def test_a_held_result_is_left_alone(result, hold, read):
    held = hold(result())
    other = result(-1)
    assert torch.equal(read(held), -other)


def test_shared_memory_is_not_reused(result):
    result().share_memory_()
    assert not result().is_shared()


def test_what_is_kept_is_bounded(monkeypatch):
    monkeypatch.setattr(_recycling, "_kept", [])
    for megabytes in (5, 6, 7, 8, 9, 100, 101, 500):
        _recycling.empty(torch.empty(0), (megabytes << 20,), torch.uint8)
        assert len(_recycling._kept) <= 4 and sum(map(len, _recycling._kept)) <= 192 << 20


def test_a_result_can_grow_though_an_earlier_one_went_to_numpy(result):
    result().numpy()
    assert result().resize_(2000, 1000).shape == (2000, 1000)
