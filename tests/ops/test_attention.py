"""Attention's corners: long and empty inputs, extreme numbers, memory."""

import math

import pytest
import torch
from support import processes
from support.ops import assert_right, ints, same

from offroad.ops import _extension
from offroad.ops.attention import attention
from offroad.ops.attention.call import Call

FP8 = torch.float8_e4m3fn


def test_reference_agrees_with_torch():
    from offroad.ops.attention import reference

    q, k, v = torch.randn(2, 9, 4, 8).double(), *torch.randn(2, 2, 9, 2, 8).double()
    heads_first = (x.transpose(1, 2) for x in (q, k, v))
    want = torch.nn.functional.scaled_dot_product_attention(*heads_first, is_causal=True, enable_gqa=True)
    torch.testing.assert_close(reference.run(Call(q, k, v, right=0))[0], want.transpose(1, 2))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize(
    ("queries", "keys", "heads", "kv_heads", "dim"),
    [
        (1, 5000, 8, 2, 128),
        (1, 35000, 2, 1, 16),
        (2, 3000, 32, 1, 64),
        (700, 900, 4, 2, 32),
        (3, 40, 2, 2, 576),
    ],
)
def test_long_sequences_and_wide_heads(queries, keys, heads, kv_heads, dim, dtype, backend):
    q, (k, v) = torch.randn(1, queries, heads, dim), torch.randn(2, 1, keys, kv_heads, dim)
    assert_right("attention", Call(q.to(dtype), k.to(dtype), v.to(dtype), right=0, return_lse=True))


def test_very_ragged_batch(backend):
    edges = ints(0, 1, 601, 603, 603, 640, 641, 650)
    q, k, v = torch.randn(3, 650, 2, 16)
    slopes = torch.rand(7, 2) / 10
    assert_right(
        "attention", Call(q, k, v, cu_seqlens_q=edges, cu_seqlens_k=edges, alibi_slopes=slopes, right=0)
    )


@pytest.mark.parametrize(("batch", "queries", "keys"), [(0, 3, 4), (2, 0, 4), (2, 3, 0), (2, 40, 0)])
def test_empty_axes(batch, queries, keys, backend):
    q, (k, v) = torch.randn(batch, queries, 2, 8), torch.randn(2, batch, keys, 2, 8)
    out, lse = attention(q, k, v, return_lse=True)
    assert same(out, torch.zeros_like(q)) and out.shape == q.shape
    assert lse.shape == (batch, 2, queries) and (lse == -math.inf).all()


@pytest.mark.parametrize("queries", [1, 40])
def test_huge_scores_pick_the_best_key(queries, backend):
    q, (k, v) = torch.randn(1, queries, 1, 16), torch.randn(2, 1, 1500, 1, 16)
    best = torch.einsum("id,jd->ij", q[0, :, 0], k[0, :, 0]).argmax(1)
    torch.testing.assert_close(attention(q, k, v, scale=1e9)[0][0], v[0, best])


@pytest.mark.parametrize("queries", [1, 40])
@pytest.mark.parametrize("spoiled", [1, 2])
@pytest.mark.parametrize("keys", [9, 1500])
def test_nan_in_a_used_slot_shows(queries, keys, spoiled, backend):
    qkv = [torch.randn(1, queries, 1, 16), *torch.randn(2, 1, keys, 1, 16)]
    qkv[spoiled][0, 3] = math.nan
    assert attention(*qkv)[0].isnan().all()


def test_slots_outside_the_window_are_unused(backend):
    q, (k, v) = torch.randn(1, 2, 2, 16), torch.randn(2, 1, 50, 2, 16)
    want = attention(q, k[:, 40:], v[:, 40:], causal=True, window=(8, 0))[0]
    k[:, :40] = v[:, :40] = math.nan
    torch.testing.assert_close(attention(q, k, v, causal=True, window=(8, 0))[0], want)


def test_limits_too_large_to_matter(backend):
    q, k, v = torch.randn(3, 1, 20, 2, 8)
    huge = 2**63 - 1
    got = attention(q, k, v, window=(huge, huge), chunk=huge, max_seqlen_q=huge, max_seqlen_k=huge)[0]
    torch.testing.assert_close(got, attention(q, k, v)[0])


def test_expanded_inputs(backend):
    q, (k, v) = torch.randn(3, 2, 4, 16), torch.randn(2, 1, 9, 1, 16).expand(2, 3, 9, 2, 16)
    torch.testing.assert_close(attention(q, k, v)[0], attention(q, k.contiguous(), v.contiguous())[0])


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, FP8])
def test_every_stored_value_is_read_exactly(dtype, isa):
    bits = torch.arange(256**dtype.itemsize).to(torch.uint8 if dtype == FP8 else torch.int16)
    v = bits.view(dtype).view(-1, 1, 1, 32)
    zeros = torch.zeros(v.shape).to(dtype)
    out, want = attention(zeros, zeros, v)[0].float(), v.float()
    assert same(out, want.where(want.isnan() | (want.abs() >= 2**-126), 0))  # fp32 denormals are flushed


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, FP8])
def test_stores_round_to_nearest_even(dtype, backend):
    """Rotating by (cos, 0) stores the exact fp32 product of two stored values."""
    count = 4096
    k_new = (torch.randn(1, count, 1, 16) * 2 ** torch.randint(-14, 7, (1, count, 1, 16)).float()).to(dtype)
    cos = (torch.rand(count, 8) * 9).to(dtype)
    cache = torch.zeros(2, *k_new.shape).to(dtype)
    attention(
        k_new[:, :0], *cache, k_new=k_new, v_new=k_new, seqlens_k=0, rotary_cos=cos,
        rotary_sin=torch.zeros_like(cos), rotary_interleaved=False,
    )  # fmt: skip
    product = k_new.float() * cos.float().repeat(1, 2)[:, None]
    assert same(cache[0], (product.clamp(-448, 448) if dtype == FP8 else product).to(dtype))


@pytest.mark.parametrize("queries", [1, 30, 300])
def test_a_sequence_gives_the_same_bits_in_any_company(queries, isa):
    q, (k, v) = torch.randn(3, queries, 4, 32), torch.randn(2, 3, 2000, 2, 32)
    together = attention(q, k, v, seqlens_k=ints(2000, 1300, 400), causal=True, window=(900, 0))[0]
    threads = torch.get_num_threads()
    torch.set_num_threads(5)
    try:
        alone = attention(q[1:2], k[1:2], v[1:2], seqlens_k=1300, causal=True, window=(900, 0))[0]
    finally:
        torch.set_num_threads(threads)
    assert torch.equal(together[1:2], alone)


def test_denormals_work_again_afterwards(isa):
    attention(*torch.randn(3, 1, 600, 4, 32))
    assert (torch.full([1 << 17], 1e-39) * 2 > 0).all()


@pytest.mark.parametrize(
    ("forced", "gradients"), [("native", False), ("portable", False), ("portable", True)]
)
def test_memory_is_linear(forced, gradients):
    """The full score matrix would take 4 GiB."""
    result = processes.hosted(
        f"""
        import resource, torch, flash_attn
        q, k, v = torch.randn(3, 1, 32768, 1, 16, requires_grad={gradients})
        peak = lambda: resource.getrusage(resource.RUSAGE_SELF).ru_maxrss // 1024
        flash_attn.flash_attn_func(q[:, :600], k[:, :600], v[:, :600], causal=True)
        before = peak()
        out = flash_attn.flash_attn_func(q, k, v, causal=True)
        print(peak() - before)
        last = (k[0, :, 0] @ q[0, -1, 0] / 4).softmax(0) @ v[0, :, 0]
        torch.testing.assert_close(out[0, -1, 0], last)
        """,
        "--backend",
        forced,
    )
    assert int(result.stdout) < 300


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_many_short_sequences_are_shared_between_threads(dtype, isa):
    batch = 37
    q, (k, v), caches = (
        torch.randn(shape).to(dtype)
        for shape in [(batch, 2, 16, 64), (2, batch, 2, 4, 64), (2, batch, 24, 4, 64)]
    )
    held, used = (torch.randint(most, (batch,), dtype=torch.int32) for most in (22, 3))
    assert_right("attention", Call(q, *caches, k_new=k, v_new=v, seqlens_k=held, seqlens_q=used, right=0))


@pytest.mark.parametrize("pairs", [False, True])
@pytest.mark.parametrize(
    ("queries", "keys", "left"), [(1, 77, -1), (3, 700, 301), (37, 37, -1), (130, 211, 44), (301, 1302, 7)]
)
def test_bf16_products(queries, keys, left, pairs, isa):
    """They take keys two at a time, so windows here start and end at odd ones. Unseen keys must stay unread."""
    q, (k, v) = torch.randn(2, queries, 6, 96).bfloat16(), torch.randn(2, 2, keys + 1, 2, 96).bfloat16()
    options = {"causal": True, "window": (left, -1), "return_lse": True, "softcap": 9.0 * (left == 44)}
    want = attention(q.float(), k[:, :keys].float(), v[:, :keys].float(), **options)
    v[:, keys:] = v[:, : keys - queries - left if left >= 0 else 0] = torch.nan
    _extension.module.allow_bf16_products(pairs)
    try:
        out, lse = attention(q, k, v, seqlens_k=keys, **options)
    finally:
        _extension.module.allow_bf16_products(True)
    assert ((out - want[0]).norm(dim=3) < 4e-3 * want[0].norm(dim=3)).all()
    torch.testing.assert_close(lse, want[1])


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("dim", [16, 96])
@pytest.mark.parametrize(
    ("queries", "group"), [(1, 5), (1, 6), (1, 7), (2, 4), (1, 13), (2, 7), (5, 3), (1, 16)]
)
def test_rows_that_are_scored_eight_at_a_time(queries, group, dim, dtype, isa):
    for keys, left in [(5, -1), (33, -1), (1100, 600)]:
        q, (k, v) = torch.randn(2, queries, 2 * group, dim), torch.randn(2, 2, keys, 2, dim)
        call = Call(q.to(dtype), k.to(dtype), v.to(dtype), left=left, right=0, return_lse=True)
        assert_right("attention", call._replace(alibi_slopes=torch.rand(2 * group)))
