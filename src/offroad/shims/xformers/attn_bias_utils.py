"""What programs check xformers' attention with: random masks, a plain reference, and a paged cache."""

import random
from itertools import accumulate, pairwise
from typing import Any

import torch
from torch import Tensor

from offroad.base.errors import InputError
from offroad.shims.xformers.ops.fmha import attn_bias as masks

__all__ = ["create_attn_bias", "pack_kv_cache", "ref_attention", "ref_attention_bmhk"]


def _pieces(draw: random.Random, total: int, count: int) -> list[int]:
    """Lengths of 0 or more that add up to `total`."""
    cuts = sorted(draw.randint(0, total) for _ in range(count - 1))
    return [end - start for start, end in pairwise([0, *cuts, total])]


def _packed(draw: random.Random, queries: int, keys: int) -> tuple[list[int], list[int]]:
    """If there are keys enough, no sequence has fewer keys than queries."""
    count = min(draw.randint(2, 6), queries, keys)
    q_lengths = [1 + more for more in _pieces(draw, queries - count, count)]
    least = q_lengths if keys >= queries else [1] * count
    return q_lengths, [sum(pair) for pair in zip(least, _pieces(draw, keys - sum(least), count), strict=True)]


def _cached(draw: random.Random, batch: int, queries: int, room: int) -> tuple[list[int], list[int]]:
    q_lengths = [queries] * batch
    for giver in range(batch - 1):
        given = draw.randint(0, max(0, min(q_lengths[giver] - 1, room - q_lengths[giver + 1])))
        q_lengths[giver] -= given
        q_lengths[giver + 1] += given
    return q_lengths, [draw.randint(min(length, room), room) for length in q_lengths]


def _cache_mask(kind: Any, draw: random.Random, batch: int, queries: int, room: int, window: int) -> Any:
    q_lengths, k_lengths = _cached(draw, batch, queries, room)
    if issubclass(kind, masks.BlockDiagonalGappyKeysMask):
        starts = [row * room + draw.randint(0, room - length) for row, length in enumerate(k_lengths)]
        return kind.from_seqlens(q_lengths, [*starts, batch * room], k_lengths)
    if kind is masks.BlockDiagonalLocalAttentionPaddedKeysMask:
        return kind.from_seqlens_local(q_lengths, room, k_lengths, window, draw.randint(0, window))
    if kind is masks.BlockDiagonalCausalLocalAttentionPaddedKeysMask:
        return kind.from_seqlens_local(q_lengths, room, k_lengths, window)
    return kind.from_seqlens(q_lengths, room, k_lengths)


def create_attn_bias(
    bias_type: Any,
    batch_size: int,
    num_heads: int,
    num_heads_groups: int,
    q_len: int,
    kv_len: int,
    device: Any,
    dtype: torch.dtype,
    requires_grad: bool,
    fmt: str,
    op: Any = None,
    page_size: int | None = None,
) -> Any:
    """A random mask of this type, for inputs in the format "BMK", "BMHK" or "BMGHK"."""
    if bias_type in (None, type(None)):
        return None
    draw = random.Random(f"{batch_size} {q_len} {kv_len} {dtype} {fmt}")
    window = draw.choice((3, 40, 200))
    if bias_type in (Tensor, masks.LowerTriangularMaskWithTensorBias):
        leading = {
            "BMK": (batch_size * num_heads,),
            "BMHK": (batch_size, num_heads),
            "BMGHK": (batch_size, num_heads_groups, num_heads),
        }[fmt]
        bias = 3 * torch.randn(*leading, q_len, kv_len, device=device, dtype=dtype)
        bias.requires_grad_(requires_grad)
        return bias if bias_type is Tensor else bias_type(bias)
    if bias_type is masks.LocalAttentionFromBottomRightMask:
        return bias_type(draw.randint(0, 5), draw.randint(0, 5))
    if not issubclass(bias_type, masks.VARLEN_BIASES):
        return bias_type(window) if "Local" in bias_type.__name__ else bias_type()
    if issubclass(bias_type, masks.BlockDiagonalMask):
        plain = masks.BlockDiagonalMask.from_seqlens(*_packed(draw, batch_size * q_len, batch_size * kv_len))
        size = window if "Local" in bias_type.__name__ else None
        return bias_type(plain.q_seqinfo, plain.k_seqinfo, None, size).to(device)
    if not hasattr(bias_type, "_UNPAGED_TYPE"):
        return _cache_mask(bias_type, draw, batch_size, q_len, kv_len, window).to(device)
    if page_size is None:
        raise InputError(f"{bias_type.__name__} needs a page_size")
    pages = -(-kv_len // page_size)
    order = draw.sample(range(batch_size * pages), batch_size * pages)
    table = torch.tensor(order, dtype=torch.int32).view(batch_size, pages)
    plain = _cache_mask(bias_type._UNPAGED_TYPE, draw, batch_size, q_len, pages * page_size, window)
    notional = (pages * page_size,) if issubclass(bias_type, masks.PagedBlockDiagonalGappyKeysMask) else ()
    return plain.make_paged(table, page_size, *notional, bias_type).to(device)


def ref_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    attn_bias: Any = None,
    drop_mask: Tensor | None = None,
    p: float = 0.0,
    scale: float | None = None,
) -> Tensor:
    """The whole matrix of scores in fp32. It shares no code with offroad's kernels."""
    q, k, v = (x.float().movedim(1, -2) for x in (q, k, v))
    scores = (q * (q.shape[-1] ** -0.5 if scale is None else scale)) @ k.mT
    if hasattr(attn_bias, "materialize"):
        attn_bias = attn_bias.materialize(scores.shape[-2:], device=scores.device)
    if attn_bias is not None:
        scores = scores + (attn_bias.flatten(0, 1) if attn_bias.dim() > scores.dim() else attn_bias).float()
    weights = scores.softmax(-1)
    return ((weights if drop_mask is None else weights * drop_mask / (1 - p)) @ v).movedim(-2, 1)


def ref_attention_bmhk(q: Tensor, k: Tensor, v: Tensor, attn_bias: Any, scale: float | None = None) -> Tensor:
    return ref_attention(q, k, v, attn_bias, scale=scale)


def pack_kv_cache(
    cache_k: Tensor, cache_v: Tensor, kv_seqlens: list[int], BLOCK_N: int
) -> tuple[Tensor, Tensor, Tensor]:
    """From (batch, slots, heads, dim) to a block table, and keys and values with only the pages in use."""
    firsts = [0, *accumulate(-(-length // BLOCK_N) for length in kv_seqlens)]
    packed = [x.new_zeros(1, firsts[-1] * BLOCK_N, *x.shape[2:]) for x in (cache_k, cache_v)]
    for target, cache in zip(packed, (cache_k, cache_v), strict=True):
        for row, first, length in zip(cache, firsts, kv_seqlens, strict=False):
            target[0, first * BLOCK_N : first * BLOCK_N + length] = row[:length]
    table = torch.tensor(firsts[:-1])[:, None] + torch.arange(-(-cache_k.shape[1] // BLOCK_N))
    return table.to(cache_k.device, torch.int32), *packed  # type: ignore[return-value]
