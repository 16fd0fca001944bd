"""What FlashAttention 2, 3 and xformers add to `torch.ops`, and FlashAttention 3's private functions."""

import pytest
import torch
from support.oracles import attend, close, visible
from support.processes import ROOT, python

import offroad
from offroad import shims
from offroad.base import ledger

EDGES = torch.tensor([0, 2, 6], dtype=torch.int32)


@pytest.fixture(autouse=True)
def _offered():
    for module in ("flash_attn.flash_attn_interface", "flash_attn_interface", "xformers.ops"):
        shims.load(module).OPERATORS.offer()
    yield
    for namespace in (
        "flash_attn",
        "flash_attn_3",
        "xformer",
        "xformers",
        "xformers_flash",
        "xformers_flash3",
    ):
        ledger.undo_within(f"torch.ops.{namespace}")


@pytest.fixture
def case():
    """Causal attention with a scale of 0.3: q, k and v, the gradient of the result, and what is wanted."""
    *qkv, grad = torch.randn(4, 2, 6, 2, 8)
    out, pull_back = torch.func.vjp(lambda *qkv: attend(*qkv, visible(6, 6), scale=0.3), *qkv)
    scores = 0.3 * torch.einsum("bqhd,bkhd->bhqk", *qkv[:2])
    lse = scores.masked_fill(~visible(6, 6), -torch.inf).logsumexp(-1)
    return qkv, grad, (out.float(), lse), pull_back(grad.double())


def all_close(got, want):
    for one, other in zip(got[: len(want)], want, strict=True):
        close(one, other)


def test_forward_operators(case):
    qkv, _, want, _ = case
    ops, mask = torch.ops, (0.3, True, -1, -1)
    all_close(ops.flash_attn._flash_attn_forward(*qkv, 0.0, *mask, 0.0, None, False), want)
    all_close(ops.flash_attn_3.fwd(*qkv, softmax_scale=0.3, is_causal=True), want)
    all_close(ops.flash_attn_3._flash_attn_forward(*qkv, softmax_scale=0.3, causal=True), want)
    all_close(ops.xformers_flash.flash_fwd(*qkv, None, None, None, 6, 6, 0.0, *mask, False, None), want)
    all_close(ops.xformers_flash3.flash_fwd(*qkv, *[None] * 4, 6, 6, 0.0, 0.3, True), want)
    bias = torch.zeros(2, 2, 6, 6).masked_fill(~visible(6, 6), -torch.inf)
    close(ops.xformer.memory_efficient_attention_forward(*qkv, bias, 0.0, 0.3), want[0])
    for given, kind in ((None, 1), (None, 2), (bias, 0)):
        out, lse, *_ = ops.xformers.efficient_attention_forward_cutlass(
            *qkv, given, *[None] * 4, 0.0, kind, True, scale=0.3
        )
        all_close((out, lse[..., :6]), want)
        assert lse.shape == (2, 2, 32)


def test_packed_operators():
    q, k, v = torch.randn(3, 6, 2, 8)
    want = torch.cat([attend(q[rows], k[rows], v[rows]) for rows in (slice(2), slice(2, 6))])
    ops, layout = torch.ops, (EDGES, EDGES, 4, 4)
    close(ops.flash_attn._flash_attn_varlen_forward(q, k, v, *layout, 0.0, 8**-0.5, False)[0], want)
    close(ops.flash_attn_3.fwd(q, k, v, *[None] * 4, EDGES, EDGES, max_seqlen_q=4, max_seqlen_k=4)[0], want)
    rest = 4, 4, 0.0, 8**-0.5, False, -1, -1, False, None
    close(ops.xformers_flash.flash_fwd(q, k, v, EDGES, EDGES, None, *rest)[0], want)
    out = ops.xformers.efficient_attention_forward_cutlass(q[None], k[None], v[None], None, *layout, 0.0, 0)[
        0
    ]
    close(out[0], want)


def test_backward_operators(case):
    qkv, grad, results, want = case
    ops, mask = torch.ops, (0.3, True, -1, -1)
    for call in (
        lambda into: ops.flash_attn._flash_attn_backward(
            grad, *qkv, *results, *into, 0.0, *mask, 0.0, None, False
        ),
        lambda into: ops.flash_attn_3.bwd(grad, *qkv, *results, *into, softmax_scale=0.3, is_causal=True),
        lambda into: ops.flash_attn_3._flash_attn_backward(grad, *qkv, *results, *[None] * 6, *into, *mask),
    ):
        call(gradients := [torch.empty_like(x) for x in qkv])
        all_close(gradients, want)
    layout = False, grad, *qkv, *results, None, None, 6, 6
    all_close(ops.xformers_flash.flash_bwd(*layout, 0.0, *mask, None), want)
    all_close(ops.xformers_flash3.flash_bwd(*layout, *mask), want)


def test_merging_operators():
    q, k, v = torch.randn(3, 2, 6, 2, 8)
    parts = [torch.ops.flash_attn_3.fwd(q, k[:, keys], v[:, keys])[:2] for keys in (slice(2), slice(2, 6))]
    outs, lses = map(torch.stack, zip(*parts, strict=True))
    close(torch.ops.flash_attn_3.fwd_combine(outs, lses.mT)[0], attend(q, k, v))
    lists = list(outs.transpose(2, 3)[:, :, None]), list(lses[:, :, None])
    (out,) = torch.ops.xformers.fmha_merge_attentions_varargs(*lists, False, None, 2, 6, 1, 2, 8)
    close(out[:, :, 0], attend(q, k, v))


def test_the_operator_appends_to_a_cache_and_writes_out_under_compile_too():
    q, k, v = torch.randn(3, 2, 6, 2, 8)
    lengths = torch.tensor([5, 5], dtype=torch.int32)

    def step(keys, values, out):
        plan = torch.ops.flash_attn_3.get_scheduler_metadata(2, 1, 6, 2, 2, 8, 8, q.dtype, lengths)
        new = k[:, 5:], v[:, 5:]
        torch.ops.flash_attn_3.fwd(
            q[:, 5:], keys, values, *new, out=out, seqused_k=lengths, scheduler_metadata=plan
        )

    for run in (torch.compile(step, backend="aot_eager", fullgraph=True), step):
        caches, out = [x.index_fill(1, torch.tensor(5), 0) for x in (k, v)], torch.empty(2, 1, 2, 8)
        run(*caches, out)
        close(out, attend(q[:, 5:], k, v))
        assert torch.equal(caches[0], k) and torch.equal(caches[1], v)


def test_the_private_functions_take_the_betas_form_too(case):
    forward, backward = (
        offroad.resolve(f"flash_attn_interface._flash_attn_{way}") for way in ("forward", "backward")
    )
    qkv, grad, results, want = case
    near, out = attend(*qkv, visible(6, 6, window=3), scale=0.3), torch.empty_like(qkv[0])
    close(forward(*qkv, *[None] * 20, 0.3, True, 2, 0)[0], near)
    close(forward(*qkv, *[None] * 20, 0.3, True, (2, 0), 0, 0.0)[0], near)
    assert forward(*qkv, out=out, softmax_scale=0.3, causal=True, window_size=(2, -1))[0] is out
    close(out, near)
    with pytest.raises(ValueError, match="early beta"):
        forward(*qkv, *[None] * 19, 0.3, causal=True)
    all_close(backward(grad, *qkv, *results, *[None] * 9, 0.3, causal=True, window_size=(-1, -1)), want)
    assert backward(grad, *qkv, *results, softmax_scale=0.3, is_causal=True).shape == (2, 2, 6)


def test_an_import_offers_them_and_they_clash_with_nothing():
    source = """
        import offroad, torch
        from support.oracles import attend, close

        q = torch.randn(1, 3, 2, 8)

        def own_copy_of_the_wrapper():
            @torch.library.custom_op("flash_attn::_flash_attn_forward", mutates_args=())
            def own(x: torch.Tensor) -> torch.Tensor:
                return x + 1

            close(torch.ops.flash_attn._flash_attn_forward(q), q + 1)
            return own

        for _ in range(2):
            offroad.install()
            assert not hasattr(torch.ops.flash_attn_3, "fwd")
            import flash_attn_interface, xformers.ops

            assert not torch._C._jit_get_schemas_for_operator("flash_attn_3::fwd")  # a library may yet load
            close(torch.ops.flash_attn_3.fwd(q, q, q)[0], attend(q, q, q))
            assert torch.ops.xformers_flash.flash_fwd.default is not None
            import xformers.ops.rope_padded

            assert callable(xformers.ops.rope_padded)
            offroad.uninstall()
            assert not hasattr(torch.ops.flash_attn_3, "fwd") and not hasattr(torch.ops.xformers_flash, "flash_fwd")

        offroad.install()
        import flash_attn, flash_attn_interface

        real = torch.library.Library("flash_attn_3", "DEF")
        real.define("fwd(Tensor q) -> Tensor")
        real.impl("fwd", torch.neg, "CPU")
        close(torch.ops.flash_attn_3.fwd(q), -q)
        assert len(torch.ops.flash_attn._flash_attn_forward.default._schema.arguments) == 11
        own = own_copy_of_the_wrapper()
        offroad.uninstall()
        close(torch.ops.flash_attn_3.fwd(q), -q)
        close(torch.ops.flash_attn._flash_attn_forward(q), q + 1)
    """
    python(source, env={"PYTHONPATH": ROOT / "tests"})
