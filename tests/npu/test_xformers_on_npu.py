"""On the emulated npu, xformers' stand-in gives what it gives on the CPU, and reads no value back."""

import pytest
import torch
from support import npu
from support.oracles import close

from offroad.shims.xformers import ops
from offroad.shims.xformers.ops import fmha, tree_attention

masks = fmha.attn_bias
PADDED = masks.BlockDiagonalCausalWithOffsetPaddedKeysMask.from_seqlens([2, 2], 8, [5, 3])
GAPPY = masks.BlockDiagonalGappyKeysMask.from_seqlens([3, 1], [2, 9, 16], [4, 0])
TABLE = torch.tensor([[3, 0], [1, 2]], dtype=torch.int32)


def alike(function, *arguments):
    got = npu.without_sync(function)(
        *(x.clone().to("npu") if torch.is_tensor(x) else x.to("npu") for x in arguments)
    )
    for one, want in zip(got, function(*arguments), strict=True):
        close(one.cpu(), want)


@pytest.mark.parametrize(
    "mask",
    [
        PADDED,
        GAPPY,
        PADDED.make_paged(TABLE, 4, masks.PagedBlockDiagonalCausalWithOffsetPaddedKeysMask),
        GAPPY.make_paged(TABLE, 4, 8, masks.PagedBlockDiagonalGappyKeysMask),
        masks.BlockDiagonalMask.from_seqlens([3, 1], [2, 14]).make_causal(),
        torch.arange(256.0).view(1, 2, 2, 4, 16).sin(),
    ],
    ids=lambda mask: type(mask).__name__,
)
def test_parts_are_merged(mask):
    def merged(q, k, v, mask):
        k, v = (x.expand(-1, -1, -1, 2, -1) for x in (k, v))
        parts = (fmha.memory_efficient_attention_partial(q, k, v, each) for each in (mask, None))
        return fmha.merge_attentions(*zip(*parts, strict=True))

    alike(merged, torch.randn(1, 4, 2, 2, 8), *torch.randn(2, 1, 16, 2, 1, 8), mask)


def test_a_cache_is_written_and_then_seen_by_a_tree():
    def step(new, k, v, bias, mask):
        q = ops.rope_padded(new, new, new, k, v, mask).view(2, 2, 2, 8)
        return k, tree_attention.tree_attention(q, q, q, k.view(2, 8, 2, 8), v.view(2, 8, 2, 8), bias, mask)

    bias = tree_attention.TreeAttnMetadata.from_tree_choices([(0,)]).attention_bias
    alike(step, torch.randn(1, 4, 2, 8), *torch.randn(2, 1, 16, 2, 8), bias, PADDED)


def test_a_quantized_cache():
    halves = torch.rand(1, 16, 2, 2).half().view(torch.int32)
    cache = torch.cat([halves, torch.randint(-(2**31), 2**31, halves.shape, dtype=torch.int32)], -1)
    alike(fmha.memory_efficient_attention_partial, torch.randn(1, 4, 2, 8), cache, cache, PADDED)
