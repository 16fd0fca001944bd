"""The compiled modules of flash-attn's csrc/. tests/programs/test_extensions.py puts upstream's Python over them."""

import pytest
import torch
import torch.nn.functional as F
from support.oracles import close, rms

from offroad import resolve

apply_rotary = resolve("rotary_emb.apply_rotary")
add_norm = resolve("dropout_layer_norm.dropout_add_ln_fwd")
parallel = resolve("dropout_layer_norm.dropout_add_ln_parallel_residual_fwd")


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.mark.parametrize("conj", [False, True])
@pytest.mark.parametrize(("dtype", "most"), [(torch.float32, 1e-6), (torch.bfloat16, 4e-3)])
def test_rotary_writes_over_the_halves_of_its_input(conj, dtype, most):
    x, angle = torch.randn(2, 7, 3, 20).to(dtype), torch.randn(7, 1, 8)
    cos, sin, rest = angle.cos().to(dtype), angle.sin().to(dtype), x[..., 16:].clone()
    a, b = x[..., :16].chunk(2, -1)
    turn = torch.complex(cos.double(), sin.double() * (-1 if conj else 1))
    want = torch.complex(a.double(), b.double()) * turn
    assert apply_rotary(a, b, cos, sin, a, b, conj) is None
    close(x, torch.cat([want.real, want.imag, rest], -1), most)


def test_rotary_checks_both_outputs_before_it_writes():
    a, b, out = torch.ones(3, 2, 4)
    with pytest.raises(ValueError, match="out2 must have shape"):
        apply_rotary(a, b, a, b, out, torch.ones(4), False)
    with pytest.raises(ValueError, match="cos must be a tensor of floats"):
        apply_rotary(a, b, a.long(), b, out, out, False)
    assert out.eq(1).all()


@pytest.mark.parametrize("is_rms", [False, True])
def test_add_norm_with_scales_and_its_statistics(is_rms, backend):
    (x, residual), (gamma, beta, columns), rows = torch.randn(2, 5, 16), torch.randn(3, 16), torch.randn(5)
    z, total, mask, mean, scale = add_norm(
        x.half(), residual, gamma, beta, rows, columns, None, None, 0.0, 1e-3, 1.0, 0, None, False, is_rms
    )
    want = x.half().double() * rows[:, None] * columns + residual
    centre = 0 if is_rms else want.mean(1, keepdim=True)
    assert (z.dtype, total.dtype, mask) == (torch.float16, torch.float32, None)
    close(z, rms(want - centre, gamma, 1e-3) + beta, 1e-3)
    close(total, want)
    close(mean, want.mean(1))
    close(scale, ((want - centre).square().mean(1) + 1e-3).rsqrt())


def test_the_sum_is_returned_only_if_it_is_not_the_input():
    x, gamma = torch.randn(3, 8).half(), torch.ones(8)
    plain = (x, None, gamma, None, None, None, None, None, 0.0, 1e-5, 1.0, 0, None)
    assert add_norm(*plain)[1] is None and add_norm(*plain, residual_in_fp32=True)[1].equal(x.float())
    results = parallel(x, None, None, gamma, None, None, None, 0.0, 1e-5, None)
    assert results[1:5] == [None] * 4 and results[0].equal(add_norm(*plain)[0])


def test_subsets_number_their_rows_from_one():
    x, residual, gamma = torch.randn(2, 8), torch.randn(4, 8), torch.randn(8)
    sources, targets = torch.tensor([[0, 2, 0, 1], [3, 0, 1, 2]], dtype=torch.int32)
    z, total, *_ = add_norm(x, residual, gamma, None, None, None, sources, targets, 0.0, 1e-5, 2.0, 3, None)
    want = residual + 2 * torch.stack([0 * x[0], x[1], 0 * x[0], x[0]])
    close(total, want)
    close(z, F.layer_norm(want, (8,), gamma)[[2, 3, 0]])


def test_dropout_follows_its_masks():
    (x0, x1, residual), (first, second) = torch.randn(3, 64, 32), torch.randn(2, 32)
    z0, z1, total, mask0, mask1, *_ = parallel(x0, x1, residual, first, None, second, first, 0.25, 1e-5, None)
    want = (x0 * mask0 + x1 * mask1) / 0.75 + residual
    assert 0.7 < mask0.float().mean() < 0.8 and not mask0.equal(mask1)
    close(total, want)
    close(z0, F.layer_norm(want, (32,), first))
    close(z1, F.layer_norm(want, (32,), second, first))


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"residual": torch.ones(1, 8)}, r"residual must have shape \(3, 8\)"),
        ({"rowscale_": torch.ones(1)}, "rowscale must have shape"),
        ({"z_subset_": torch.ones(3)}, "given together"),
        ({"gamma": torch.ones(4)}, "gamma"),
        ({"dropout_p": 1.0}, "dropout_p"),
    ],
)
def test_add_norm_refuses(change, words):
    given = dict.fromkeys(("residual", "beta_", "rowscale_", "colscale_", "x0_subset_", "z_subset_", "gen_"))
    given |= {
        "gamma": torch.ones(8),
        "dropout_p": 0.0,
        "epsilon": 1e-5,
        "rowscale_const": 1.0,
        "z_numrows": 0,
    }
    with pytest.raises(ValueError, match=words):
        add_norm(torch.ones(3, 8), **given | change)


def test_dense_with_an_activation():
    forward = resolve("fused_dense_lib.linear_act_forward")
    x, weight, bias = torch.randn(3, 8), torch.randn(16, 8), torch.randn(16)
    before = x.double() @ weight.double().T + bias
    with torch.autocast("cpu"):  # a compiled function does not see it
        out, saved = forward(x, weight, bias, True, True, 0)
    close(out, F.gelu(before, approximate="tanh"))
    close(saved, before)
    out, bits = forward(x, weight, bias, False, True, 0)
    close(out, before.relu())
    assert (bits[..., None] >> torch.arange(8) & 1).flatten(1).bool().equal(before > 0)
    assert len(forward(x, weight, None, False, False, 0)) == 1


@pytest.mark.parametrize("smoothing", [0.0, 0.2])
def test_cross_entropy(smoothing):
    forward = resolve("xentropy_cuda_lib.forward")
    logits, labels = torch.randn(4, 10).half(), torch.tensor([3, 9, -100, 10])
    losses, lse = forward(logits, labels, smoothing)
    exact = logits.double()
    close(lse, exact.logsumexp(1))
    close(losses[:2], F.cross_entropy(exact[:2], labels[:2], reduction="none", label_smoothing=smoothing))
    # Labels of another rank's classes.
    shard = forward(logits, labels, smoothing, total_classes=40)[0]
    torch.testing.assert_close(shard[2:], smoothing * (lse - exact.sum(1) / 40)[2:].float())


def test_a_backward_function_says_why_it_is_missing():
    with pytest.raises(NotImplementedError, match="for inference"):
        resolve("dropout_layer_norm.dropout_add_ln_bwd")()
