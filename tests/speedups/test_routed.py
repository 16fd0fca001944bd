"""Experts and unmasked attention, by torch's own functions, as on a CPU with arithmetic for both half dtypes."""

import pytest
import torch
from torch.nn import functional as F
from torch.testing import assert_close

from offroad.base import report
from offroad.ops import _extension
from offroad.speedups import overrides

ON_X86 = _extension.module.active_isa() in ("avx2", "avx512")
HAS_BF16_PRODUCTS = _extension.module.active_isa() == "avx512" and _extension.module.has_bf16_products()


@pytest.fixture
def calls():
    """Gives the ops that have run since."""
    before, undo = report.calls.copy(), overrides._override(frozenset())
    yield lambda: {key[0] for key, count in report.calls.items() if count != before.get(key)}
    undo()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("by_columns", [False, True])
def test_experts(by_columns, dtype, calls):
    counts = (3, 0, 9, 1)
    x, weight = torch.randn(13, 72).to(dtype), torch.randn(4, 96, 72).to(dtype).mT
    weight = weight.contiguous() if by_columns else weight
    got = F.grouped_mm(x, weight, offs=torch.tensor(counts).cumsum(0).int())
    want = torch.cat(
        [rows @ each for rows, each in zip(x.double().split(counts), weight.double(), strict=True)]
    )
    assert_close(got, want.to(dtype))
    assert got.is_contiguous() and calls() == {"linear"}


def test_experts_have_gradients(calls):
    x, weight = torch.randn(6, 64, requires_grad=True), torch.randn(2, 64, 64, requires_grad=True)
    got, want = F.grouped_mm(x, weight, offs=torch.tensor([3, 6]).int()), x.view(2, 3, 64) @ weight
    grads = (torch.autograd.grad(y.square().sum(), (x, weight)) for y in (got, want))
    assert_close(*grads, atol=1e-3, rtol=1e-4)


@pytest.mark.parametrize(
    ("depth", "experts", "offsets"), [(63, 2, torch.int32), (64, 3, torch.int32), (64, 2, torch.int64)]
)
def test_bad_experts_get_torchs_error(depth, experts, offsets, calls):
    with pytest.raises(RuntimeError):
        F.grouped_mm(
            torch.ones(4, depth), torch.ones(experts, depth, 64), offs=torch.tensor([2, 4], dtype=offsets)
        )
    assert not calls()


@pytest.mark.parametrize(
    ("dtype", "queries", "is_causal", "is_taken"),
    [
        (torch.float32, 260, True, True),
        (torch.float32, 1, False, True),
        (torch.float32, 40, False, True),
        (torch.float32, 40, True, False),
        (torch.bfloat16, 2, False, True),
        (torch.bfloat16, 260, True, HAS_BF16_PRODUCTS),
        (torch.float16, 260, True, False),
    ],
    ids=str,
)
def test_attention(dtype, queries, is_causal, is_taken, calls):
    inputs = [
        torch.randn(2, tokens, heads, 64).to(dtype).transpose(1, 2)
        for tokens, heads in ((queries, 4), (260, 2), (260, 2))
    ]
    results = []
    for each in (inputs, [x.double() for x in inputs]):
        leaves = [x.requires_grad_() for x in each]
        out = F.scaled_dot_product_attention(*leaves, is_causal=is_causal, scale=0.1, enable_gqa=True)
        results.append([out, *torch.autograd.grad(out.square().sum(), leaves)])
    for got, want in zip(*results, strict=True):
        assert got.stride() == want.stride()
        assert (got - want).norm() < (1e-5 if dtype is torch.float32 else 1e-2) * want.norm()
    assert calls() == ({"attention"} if is_taken and ON_X86 else set())
