"""xformers' masks for caches, its LSE, and the functions beside its attention."""

import math

import pytest
import torch
from support.oracles import attend, close, rms, rotate, visible
from torch.fx.experimental.proxy_tensor import make_fx

import offroad

QUERIES, LENGTHS, STARTS = [3, 1, 2], [4, 7, 2], [1, 8, 21]
TABLE = [[5, 0], [2, 3], [4, 1]]


def xformers(name):
    return offroad.resolve(f"xformers.{name}")


def mask_class(name):
    return xformers(f"ops.fmha.attn_bias.{name}Mask")


def band(left, right):
    def keep(queries, keys):
        back = torch.arange(queries)[:, None] + keys - queries - torch.arange(keys)
        return (back <= left) & (back >= -right)

    return keep


def cache_masks():
    """By name: a mask over three sequences of 8 slots, each one's keys, and which of those a query sees."""
    padded = [range(8 * row, 8 * row + length) for row, length in enumerate(LENGTHS)]
    gappy = [range(start, start + length) for start, length in zip(STARTS, LENGTHS, strict=True)]
    table, found = torch.tensor(TABLE, dtype=torch.int32), {}
    slots = [4 * page + slot for row in TABLE for page in row for slot in range(4)]
    for causal, keep in (("", band(9, 9)), ("CausalWithOffset", band(9, 0))):
        for kind, keys, sizes, notional in (
            ("Padded", padded, (8, LENGTHS), ()),
            ("Gappy", gappy, ([*STARTS, 24], LENGTHS), (8,)),
        ):
            name = f"BlockDiagonal{causal}{kind}Keys"
            mask = mask_class(name).from_seqlens(QUERIES, *sizes)
            paged = mask.make_paged(table, 4, *notional, mask_class(f"Paged{name}"))
            found[name] = mask, keys, keep
            found[f"Paged{name}"] = paged, [[slots[key] for key in own] for own in keys], keep
    for name, window, keep in (("Local", (2, 1), band(2, 1)), ("CausalLocal", (2,), band(1, 0))):
        name = f"BlockDiagonal{name}AttentionPaddedKeys"
        found[name] = mask_class(name).from_seqlens_local(QUERIES, 8, LENGTHS, *window), padded, keep
    for name, sizes in (("PaddedKeys", [LENGTHS]), ("GappyKeys", [[1, 0, 5], LENGTHS])):
        direct = mask_class(f"PagedBlockDiagonal{name}").from_seqlens(QUERIES, *sizes, table, 4)
        found[f"direct {name}"] = direct, *found[f"PagedBlockDiagonal{name}"][1:]
    return found


def test_each_cache_mask_takes_the_op_and_reads_no_other_slot(backend, calls):
    q, (k, v) = torch.randn(1, 6, 2, 3, 8), torch.randn(2, 1, 24, 2, 1, 8)
    for mask, keys, keep in cache_masks().values():
        unused = torch.tensor(sorted(set(range(24)).difference(*keys)))
        junk = [x.index_fill(1, unused, math.nan).expand(-1, -1, -1, 3, -1) for x in (k, v)]
        out, lse = xformers("ops.fmha.memory_efficient_attention_partial")(q, *junk, mask.to("cpu"))
        want = [
            attend(rows, k[0, list(own), :, 0], v[0, list(own), :, 0], keep(len(rows), len(own)))
            for rows, own in zip(q[0].flatten(1, 2).split(QUERIES), keys, strict=True)
        ]
        close(out[0].flatten(1, 2), torch.cat(want))
        scores = torch.einsum("qghd,kgd->ghqk", q[0].double(), k[0, :, :, 0].double()) / 8**0.5
        matrix = mask.materialize((6, 24))
        close(lse[0], (scores + matrix).logsumexp(-1))
        close(xformers("ops.memory_efficient_attention")(q.double(), k.double(), v.double(), mask), out)
    assert calls() == {("attention", backend): 12}


def test_a_window_on_both_sides(backend):
    q, (k, v) = torch.randn(2, 5, 2, 8), torch.randn(2, 2, 9, 2, 8)
    mask = mask_class("LocalAttentionFromBottomRight")(2, 1)
    close(xformers("ops.memory_efficient_attention")(q, k, v, mask), attend(q, k, v, band(2, 1)(5, 9)))
    assert torch.equal(mask.materialize((5, 9)) == 0, band(2, 1)(5, 9))


def test_lengths_that_grow_in_place_are_followed(backend):
    """As decoding loops written for CUDA graphs do it."""
    mask = mask_class("BlockDiagonalCausalWithOffsetPaddedKeys").from_seqlens([1, 1], 6, [2, 3])
    q, (k, v) = torch.randn(1, 2, 2, 8), torch.randn(2, 1, 12, 2, 8)
    mask.k_seqinfo.seqlen.add_(2)
    want = torch.cat([attend(q[:, :1], k[:, :4], v[:, :4]), attend(q[:, 1:], k[:, 6:11], v[:, 6:11])], 1)
    close(xformers("ops.memory_efficient_attention")(q, k, v, mask), want)
    mask.k_seqinfo.from_seqlens_padded_inplace([1, 1])
    close(xformers("ops.memory_efficient_attention")(q, k, v, mask), v[:, ::6])


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda: mask_class("BlockDiagonalPaddedKeys").from_seqlens([1], 4, [5]), "padding"),
        (lambda: mask_class("BlockDiagonalGappyKeys").from_seqlens([1], [0], [2]), "then the end"),
        (lambda: mask_class("BlockDiagonalGappyKeys").from_seqlens([1], [3, 4], [2]), "past the last"),
        (lambda: mask_class("LocalAttentionFromBottomRight")(-1, 0), "0 or more"),
        (
            lambda: mask_class("BlockDiagonal").from_seqlens([3], [2]).make_causal_from_bottomright(),
            "see none",
        ),
        (lambda: cache_masks()["BlockDiagonalGappyKeys"][0].make_paged(None, 3, 8, None), "divisible"),
    ],
)
def test_bad_masks(make, words):
    with pytest.raises(ValueError, match=words):
        make()


def test_parts_merge_to_the_whole_and_share_its_gradient():
    partial = xformers("ops.fmha.memory_efficient_attention_partial")
    (q, k, v, grad), bias = torch.randn(4, 2, 6, 2, 8), torch.randn(2, 2, 6, 6)
    bias[0, :, :, :2] = -math.inf  # some queries see nothing of the first part
    parts = [partial(q, k[:, keys], v[:, keys], bias[..., keys]) for keys in (slice(2), slice(2, 6))]
    out, lse = xformers("ops.fmha.merge_attentions")(*zip(*parts, strict=True))
    want, pull_back = torch.func.vjp(lambda *qkv: attend(*qkv, bias=bias), q, k, v)
    close(out, want)
    close(lse, (torch.einsum("bqhd,bkhd->bhqk", q, k) / 8**0.5 + bias).logsumexp(-1))
    gradients = xformers("ops.memory_efficient_attention_backward")(grad, out, lse, q, k, v, bias)
    for got, wanted in zip(gradients, pull_back(grad.double()), strict=True):
        close(got, wanted)


def test_a_wider_output_is_not_rounded_first():
    q, k, v = torch.randn(3, 1, 5, 2, 8).bfloat16()
    close(xformers("ops.memory_efficient_attention")(q, k, v, output_dtype=torch.float32), attend(q, k, v))


def test_quantized_inputs():
    pack, scale = xformers("ops.fmha.common.pack_fp8_tensorwise_per_head"), torch.tensor([[0.5, 2.0]])
    qkv = torch.randn(3, 1, 5, 2, 8).to(torch.float8_e4m3fn)
    got = xformers("ops.fmha.flash3.FwOp").apply(
        xformers("ops.fmha.Inputs")(*(pack(x, scale, torch.float32) for x in qkv)), False
    )
    close(got[0], attend(*(qkv.float() * scale[0, :, None])))


def test_quantized_caches():
    q, halves = torch.randn(1, 3, 2, 16), torch.rand(2, 1, 5, 1, 2, 2).half()
    scale, shift = halves[..., None].unbind(-2)
    codes = torch.randint(16, (2, 1, 5, 1, 2, 8))
    nibbles = (codes[..., ::2] + 16 * codes[..., 1::2]).to(torch.uint8)
    packed = torch.cat([x.view(torch.int32)[..., 0] for x in (halves, nibbles)], -1).expand(-1, -1, -1, 2, -1)
    close(
        xformers("ops.memory_efficient_attention")(q, *packed),
        attend(q, *(codes * scale + shift).flatten(-2)),
    )
    with pytest.raises(ValueError, match="one for each group"):
        xformers("ops.memory_efficient_attention")(q, *packed[..., :2])

    codes, scales = torch.randn(2, 1, 5, 1, 16).to(torch.float8_e4m3fn), halves.view(torch.int32)[..., 0, 0]
    inputs = xformers("ops.fmha.triton_splitk.InputsFp8")(
        q, *codes.view(torch.int32), k_fp8_scale_shift=scales[0], v_fp8_scale_shift=scales[1]
    )
    got, _ = xformers("ops.fmha.triton_splitk.FwOp").apply(inputs, False)
    close(got, attend(q, *(codes.half() * scale[..., 0, :] + shift[..., 0, :])))


@pytest.mark.parametrize("adjacents", [True, False])
def test_rope_padded(adjacents):
    mask = mask_class("BlockDiagonalCausalWithOffsetPaddedKeys").from_seqlens([2, 1], 5, [4, 1])
    q, (k, v), caches = torch.randn(1, 3, 4, 8), torch.randn(2, 1, 3, 2, 8), torch.zeros(2, 1, 10, 2, 8)

    def turned(x):
        at = [rotate(row.expand(4, -1, -1), 8, 50.0, adjacents, 2) for row in x[0]]
        return torch.stack([at[0][2], at[1][3], at[2][0]])

    out = xformers("ops.rope_padded")(q, k, v, *caches, mask, theta=50.0, linear_scale=2, adjacents=adjacents)
    close(out[0], turned(q))
    close(caches[0, 0, [2, 3, 5]], turned(k))
    assert torch.equal(caches[1, 0, [2, 3, 5]], v[0]) and caches[:, 0, [0, 1, 4, 6, 7, 8, 9]].eq(0).all()
    before = caches.clone()
    mask.k_seqinfo.seqlen.add_(2)
    with pytest.raises(ValueError, match="at most its padding"):
        xformers("ops.rope_padded")(q, k, v, *caches, mask)
    assert torch.equal(caches, before)


def test_each_node_of_a_tree_sees_the_cache_and_its_ancestors():
    tree = xformers("ops.tree_attention.TreeAttnMetadata").from_tree_choices([(0,), (1,), (0, 0)])
    (q, k, v), caches = torch.randn(3, 2, 4, 2, 8), torch.randn(2, 2, 6, 2, 8)
    mask = mask_class("BlockDiagonalPaddedKeys").from_seqlens([4, 4], 6, [5, 2])
    out = xformers("ops.tree_attention.tree_attention")(q, k, v, *caches, tree.attention_bias, mask)
    for row, length in enumerate([5, 2]):
        for path in ([0, 1, 3], [0, 2]):
            keys = [
                torch.cat([old[row, :length], new[row, path]])
                for old, new in zip(caches, (k, v), strict=True)
            ]
            close(out[row, path], attend(q[row, path], *keys, visible(len(path), length + len(path))))


def test_the_small_functions():
    norm, (x, y) = xformers("ops.RMSNorm")(8), torch.randn(2, 3, 8)
    total = x + y
    with torch.no_grad():
        close(norm.increment_and_forward_(x, y), rms(total, eps=1e-6))
    close(x, total)
    whole = torch.randn(2, 3, 4)
    stacked = xformers("ops.stack_or_none")(whole.unbind(1), 1)
    assert torch.equal(stacked, whole) and stacked.data_ptr() == whole.data_ptr()
    assert xformers("ops.stack_or_none")([whole[0], whole[1].clone()], 0) is None
    a, b = torch.randn(4, 6), torch.randn(6, 4)
    tiles = xformers("ops.tiled_matmul")(*([row.chunk(2, 1) for row in m.chunk(2)] for m in (a, b)))
    close(torch.cat([torch.cat(row, 1) for row in tiles]), a @ b)
    close(xformers("ops.masked_matmul")(a, b, torch.eye(4).bool()).exp(), (a @ b).exp() * torch.eye(4))
    w12, w3 = torch.randn(2, 5, 6), torch.randn(3, 5)
    gate, value = a @ w12.mT
    close(xformers("ops.SwiGLUPackedFusedOp")(a, w12, None, w3, None), gate * gate.sigmoid() * value @ w3.T)


def test_a_decoding_step_traces_whole_and_follows_its_lengths():
    mask = mask_class("BlockDiagonalCausalWithOffsetPaddedKeys").from_seqlens([1, 1], 4, [2, 3])
    rope, attention = xformers("ops.rope_padded"), xformers("ops.memory_efficient_attention")

    def step(new, k, v):
        return attention(rope(new, new, new, k, v, mask), k, v, mask)

    new, caches = torch.randn(1, 2, 2, 8), torch.randn(2, 1, 8, 2, 8)
    recorded = make_fx(step)(new, *caches.clone())  # as a CUDA graph's capture, it may read no value
    mask.k_seqinfo.seqlen.add_(1)
    want = step(new, *caches.clone())
    close(recorded(new, *caches.clone()), want)
    close(torch.compile(step, fullgraph=True, backend="eager")(new, *caches.clone()), want)


def test_keys_in_other_groups_than_the_queries():
    q, k = torch.randn(1, 3, 2, 3, 8), torch.randn(1, 5, 1, 3, 8)
    with pytest.raises(ValueError, match="the 2 groups of query"):
        xformers("ops.memory_efficient_attention")(q, k, k)


def test_autocast_does_not_round_a_wider_output():
    (q, k, v), bias = torch.randn(3, 1, 4, 2, 8).bfloat16(), torch.zeros(1, 2, 4, 4).bfloat16()
    with torch.autocast("cpu"):
        out = xformers("ops.memory_efficient_attention")(q, k, v, bias, output_dtype=torch.float32)
    close(out, attend(q, k, v))
