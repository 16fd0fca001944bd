"""What differs between the dialects: results, marks for empty rows, and extra arguments."""

import math

import pytest
import torch
from support.ops import ints
from torch.testing import assert_close

from offroad import resolve
from offroad.ops.attention import attention

EDGES = ints(0, 4, 9)


def test_packed_forms():
    qkv = torch.randn(2, 9, 3, 2, 8)
    q, k, v = qkv.unbind(2)
    want = attention(q, k, v, causal=True, scale=0.2)[0]
    assert_close(resolve("flash_attn.flash_attn_kvpacked_func")(q, qkv[:, :, 1:], 0.0, 0.2, True), want)
    fa3 = resolve("flash_attn_interface.flash_attn_qkvpacked_func")
    assert_close(fa3(qkv, 0.2, True), want)
    grouped = torch.cat([q, k[:, :, :1], v[:, :, :1]], 2)
    assert_close(fa3(grouped, num_heads_q=2), attention(q, k[:, :, :1], v[:, :, :1])[0])
    edges = ints(0, 9, 18)
    varlen = resolve("flash_attn.flash_attn_varlen_kvpacked_func")
    assert_close(
        varlen(q.flatten(0, 1), qkv.flatten(0, 1)[:, 1:], edges, edges, 9, 9, 0.0, 0.2, True),
        want.flatten(0, 1),
    )
    with pytest.raises(ValueError, match="qkv must have shape"):
        resolve("flash_attn.flash_attn_qkvpacked_func")(qkv[:, :, 1:])


def test_rows_with_no_key(backend):
    q, (k, v) = torch.randn(1, 3, 2, 8), torch.randn(2, 1, 2, 2, 8)
    fa2, fa3 = (resolve(f"{dialect}.flash_attn_func") for dialect in ("flash_attn", "flash_attn_interface"))
    assert fa2(q, k, v, causal=True, return_attn_probs=True)[1][0, 0, 0] == math.inf
    assert fa3(q, k, v, causal=True, return_attn_probs=True)[1][0, 0, 0] == -math.inf
    assert (fa3(q, k[:, :0], v[:, :0], return_attn_probs=True)[1] == math.inf).all()
    vllm = resolve("vllm.vllm_flash_attn.flash_attn_varlen_func")
    for version, mark in ((2, math.inf), (3, -math.inf)):
        _, lse = vllm(
            q[0],
            k[0],
            v[0],
            3,
            ints(0, 3),
            2,
            ints(0, 2),
            causal=True,
            return_softmax_lse=True,
            fa_version=version,
        )
        assert lse[0, 0] == mark
    sinks = torch.tensor([0.5, -2.0])
    sgl = resolve("sgl_kernel.flash_attn.flash_attn_with_kvcache")
    out, lse, _, _ = sgl(q, k, v, causal=True, sinks=sinks, return_softmax_lse=True)
    assert_close(lse[0, :, 0], sinks)
    assert (out[0, 0] == 0).all()


def test_private_forward_functions():
    q, k, v = torch.randn(3, 9, 2, 8)
    dense = resolve("flash_attn.flash_attn_interface._flash_attn_forward")
    out, lse, probabilities, rng_state = dense(
        q[None], k[None], v[None], 0.0, 0.3, False, 2, 1, 0.0, None, False
    )
    assert_close((out, lse), attention(q[None], k[None], v[None], scale=0.3, window=(2, 1), return_lse=True))
    assert probabilities.shape == (0,) and rng_state.shape == (2,)

    varlen = resolve("flash_attn.flash_attn_interface._flash_attn_varlen_forward")
    out, lse, _, _ = varlen(
        q, k, v, EDGES, EDGES, 5, 5, 0.0, 0.3, False, leftpad_k=ints(0, 1), seqused_k=ints(4, 3)
    )
    assert_close(out[None, 4:], attention(q[None, 4:], k[None, 5:7], v[None, 5:7], scale=0.3)[0])
    assert lse.shape == (2, 9)


def test_fa2_pages_take_their_lengths_from_cu_seqlens_k(backend):
    q, (k, v) = torch.randn(9, 2, 8), torch.randn(2, 4, 3, 2, 8)
    table = ints([3, 1, -1], [0, 2, -1])
    out = resolve("flash_attn.flash_attn_varlen_func")(
        q, k, v, EDGES, ints(0, 6, 11), 5, 6, block_table=table
    )
    assert_close(
        out[None, 4:], attention(q[None, 4:], *(x[[0, 2]].flatten(0, 1)[None, :5] for x in (k, v)))[0]
    )


def test_a_cache_with_spare_rows_needs_no_lengths(backend):
    q, (k, v) = torch.randn(2, 1, 2, 8), torch.randn(2, 3, 5, 2, 8)
    assert_close(resolve("flash_attn.flash_attn_with_kvcache")(q, k, v), attention(q, k[:2], v[:2])[0])


@pytest.mark.parametrize("dialect", ["sgl_kernel.flash_attn", "vllm.vllm_flash_attn"])
def test_out_is_written_and_descales_are_for_fp8_alone(dialect):
    q, k, v = torch.randn(3, 9, 2, 8)
    out = torch.zeros(9, 2, 2, 8)[:, 0]
    lengths = {
        "cu_seqlens_q": EDGES,
        "cu_seqlens_k": EDGES,
        "max_seqlen_q": 5,
        "max_seqlen_k": torch.tensor(5),
    }
    got = resolve(f"{dialect}.flash_attn_varlen_func")(
        q, k, v, **lengths, out=out, k_descale=torch.full((2, 2), 3.0)
    )
    assert got is out
    assert_close(out, attention(q, k, v, **lengths)[0])


def test_default_scale_with_qv():
    (q, k), (qv, v) = torch.randn(2, 9, 2, 8), torch.randn(2, 9, 2, 24)
    lengths = {"cu_seqlens_q": EDGES, "cu_seqlens_k": EDGES, "max_seqlen_q": 5, "max_seqlen_k": 5}
    vllm = resolve("vllm.vllm_flash_attn.flash_attn_varlen_func")(q, k, v, q_v=qv, fa_version=3, **lengths)
    assert_close(vllm, attention(q, k, v, qv=qv, scale=8**-0.5, **lengths)[0])
    fa3 = resolve("flash_attn_3.flash_attn_interface.flash_attn_varlen_func")(q, k, v, qv=qv, **lengths)
    assert_close(fa3, attention(q, k, v, qv=qv, scale=32**-0.5, **lengths)[0])


def test_only_qv(backend):
    function = resolve("sgl_kernel.flash_attn.flash_attn_with_kvcache")
    qv, v_cache = torch.randn(2, 1, 4, 24), torch.randn(2, 7, 1, 24)
    want = attention(qv, v_cache, v_cache)[0]
    assert_close(function(None, None, v_cache, qv=qv, only_qv=True), want)
    junk = torch.full((2, 7, 1, 8), math.nan)
    assert_close(function(torch.randn(2, 1, 4, 8), junk, v_cache, qv=qv, only_qv=True), want)

    k, v = torch.randn(2, 1, 1, 8), torch.randn(2, 1, 1, 24)
    kept = torch.randn(2, 7, 1, 8)
    for k_cache in (None, kept):
        cache = v_cache.clone()
        out = function(None, k_cache, cache, k, v, qv=qv, cache_seqlens=6, only_qv=True)
        assert torch.equal(cache[:, 6:], v)
        assert_close(out, attention(qv, cache, cache)[0])
    assert torch.equal(kept[:, 6:], k)


def test_combine():
    q, (k, v) = torch.randn(1, 3, 2, 8), torch.randn(2, 1, 10, 2, 8)
    parts = [
        attention(q, k[:, keys], v[:, keys], return_lse=True)
        for keys in (slice(4), slice(4, 4), slice(4, 10))
    ]
    outs, lses = torch.stack([out for out, _ in parts]), torch.stack([lse.mT for _, lse in parts])
    outs[1] = math.nan
    out, lse = resolve("flash_attn_interface.flash_attn_combine")(outs, lses)
    assert_close((out, lse.mT), attention(q, k, v, return_lse=True))


def test_tuning_arguments_change_nothing():
    q, (k, v), lengths = torch.randn(2, 1, 2, 8), torch.randn(2, 2, 5, 2, 8), ints(5, 2)
    plan = resolve("flash_attn_interface.get_scheduler_metadata")(2, 1, 5, 2, 2, 8, lengths)
    out = resolve("flash_attn_interface.flash_attn_with_kvcache")(
        q, k, v, cache_seqlens=lengths, scheduler_metadata=plan, num_splits=4, pack_gqa=True, sm_margin=8
    )
    assert torch.equal(out, attention(q, k, v, seqlens_k=lengths)[0])


@pytest.mark.parametrize("dialect", ["flash_attn_interface", "sgl_kernel.flash_attn"])
def test_lengths_of_new_keys_without_new_keys(dialect):
    """SGLang's attention back end makes this call, with the lengths of all the keys."""
    q, (k, v) = torch.randn(9, 2, 8), torch.randn(2, 2, 8, 2, 8)
    layout = {"page_table": ints(1, 0)[:, None], "cu_seqlens_q": EDGES, "max_seqlen_q": 5, "causal": True}
    attend = resolve(f"{dialect}.flash_attn_with_kvcache")
    got = attend(q, k, v, cache_seqlens=ints(6, 7), cu_seqlens_k_new=ints(0, 6, 13), **layout)
    assert_close(got, attention(q, k, v, seqlens_k=ints(6, 7), **layout)[0])


def private(name):
    """Under the name that diffusers imports."""
    function = resolve(f"flash_attn.flash_attn_interface._wrapped_flash_attn_{name}")
    assert function is resolve(f"flash_attn.flash_attn_interface._flash_attn_{name}")
    return function


def test_private_backward_over_blocks_of_keys():
    """As in ring attention, each block is given the output and LSE of all of them."""
    q, k, v = (torch.randn(2, 6, heads, 8, requires_grad=True) for heads in (4, 2, 2))
    options = (0.0, 0.3, False, -1, -1, 2.0, None, False)
    out, lse, _, _ = private("forward")(q, k, v, *options)
    dout = torch.randn_like(out)
    want = torch.autograd.grad(out, (q, k, v), dout)
    dq, (dk, dv) = torch.empty(2, *q.shape), torch.empty(2, *k.shape)
    with torch.no_grad():
        for i, keys in enumerate((slice(2), slice(2, 6))):
            targets = dq[i], dk[:, keys], dv[:, keys]
            private("backward")(dout, q, k[:, keys], v[:, keys], out, lse, *targets, *options)
    assert_close((dq.sum(0), dk, dv), want)
    with pytest.raises(ValueError, match="softmax_lse must have shape"):
        private("backward")(dout, q, k, v, out, lse.mT, None, None, None, *options)


@pytest.mark.parametrize("keys", [ints(0, 2, 9), ints(0, 0, 9), ints(0, 0, 0)])
def test_private_varlen_backward_with_rows_that_see_no_key(keys):
    qkv = [torch.randn(9, 2, 8, requires_grad=True) for _ in range(3)]
    options = (EDGES, keys, 5, 9, 0.0, 0.3, True, 3, -1, 0.0, torch.rand(2), False)
    out, lse, _, _ = private("varlen_forward")(*qkv, *options)
    dout, got = torch.randn_like(out), torch.empty(3, 9, 2, 8).unbind()
    private("varlen_backward")(dout, *qkv, out, lse, *got, *options)
    assert_close(got, torch.autograd.grad(out, qkv, dout))


def test_a_huge_window_is_no_limit(backend):
    attend, x = resolve("flash_attn.flash_attn_func"), torch.randn(1, 5, 2, 8)
    assert_close(attend(x, x, x, window_size=(2**70, 2**70)), attend(x, x, x))
    with pytest.raises(ValueError, match="window_size"):
        attend(x, x, x, window_size=(float("inf"), 0))


def test_combining_a_split_that_had_no_keys():
    out, lse = torch.randn(2, 1, 3, 2, 8), torch.randn(2, 1, 3, 2)
    lse[1] = torch.inf
    assert_close(resolve("flash_attn_interface.flash_attn_combine")(out, lse), (out[0], lse[0]))
