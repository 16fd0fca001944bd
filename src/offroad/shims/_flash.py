"""What the FlashAttention dialects share."""

import math
from typing import Any

import torch
from torch import Tensor

from offroad.base.errors import InputError
from offroad.ops.attention.call import FP8
from offroad.shims._common import check_out

# The canonical op's arguments under upstream's names, for error messages.
NAMES = "left=window_size scale=softmax_scale chunk=attention_chunk seqlens_q=seqused_q seqlens_k=seqused_k"
CACHE_NAMES = (
    f"{NAMES} k=k_cache v=v_cache k_new=k v_new=v seqlens_k=cache_seqlens cache_rows=cache_batch_idx "
    "leftpad_k=cache_leftpad cu_seqlens_new=cu_seqlens_k_new rotary_offsets=rotary_seqlens"
)


def refuse_dropout(dropout_p: float) -> None:
    if dropout_p:
        raise NotImplementedError(f"offroad is for inference: dropout_p must be 0, not {dropout_p}")


def unpack(name: str, packed: Tensor, rank: int) -> tuple[Tensor, ...]:
    """The views of a "qkv" or "kv" tensor, whose parts lie along the axis before the heads."""
    if packed.dim() != rank or packed.shape[-3] != len(name):
        axes = "batch, tokens" if rank == 5 else "tokens"
        raise InputError(
            f"{name} must have shape ({axes}, {len(name)}, heads, dim), not {tuple(packed.shape)}"
        )
    return packed.unbind(-3)


def split_heads(qkv: Tensor, num_heads_q: int | None) -> tuple[Tensor, Tensor, Tensor]:
    """The views of (batch, tokens, 3, heads, dim), or of (batch, tokens, all three's heads, dim)."""
    if qkv.dim() != 4:
        unpack("qkv", qkv, 5)
        if num_heads_q not in (None, qkv.shape[3]):
            raise InputError(f"num_heads_q = {num_heads_q}, but qkv has {qkv.shape[3]} query heads")
        return qkv[:, :, 0], qkv[:, :, 1], qkv[:, :, 2]
    total = qkv.shape[2]
    if num_heads_q is None or not 0 < num_heads_q < total or (total - num_heads_q) % 2:
        raise InputError(
            f"num_heads_q = {num_heads_q} does not split the {total} heads of qkv into q, k and v"
        )
    values = (total + num_heads_q) // 2
    return qkv[:, :, :num_heads_q], qkv[:, :, num_heads_q:values], qkv[:, :, values:]


def whole_cache(k_cache: Any, k: Tensor | None, table: Tensor | None) -> int | None:
    """What cache_seqlens=None stands for. Spelling it out lets a cache have spare rows."""
    plain = k is None and table is None and isinstance(k_cache, Tensor) and k_cache.dim() == 4
    return k_cache.shape[1] if plain else None


def descales(q: Tensor, *scales: Tensor | None) -> dict[str, Any]:
    """Engines pass descales whatever the dtype, and upstream defines them for fp8 alone."""
    if getattr(q, "dtype", None) != FP8:
        return {}
    return {"q_descale": scales[0], "k_descale": scales[1], "v_descale": scales[2]}


def check_attention_out(out: Tensor, q: Tensor, v: Tensor) -> None:
    dtype = torch.bfloat16 if q.dtype == FP8 else q.dtype
    check_out("out", out, (*q.shape[:-1], v.shape[-1]), dtype, q.device)


def fa2_lse(lse: Tensor | None) -> Tensor:
    """FlashAttention 2 marks a row with no key by +inf."""
    assert lse is not None
    return lse.masked_fill(lse == -math.inf, math.inf)


def fa3_lse(lse: Tensor | None, v: Tensor) -> Tensor:
    """FlashAttention 3 and its forks do so only when there are no keys at all."""
    assert lse is not None
    return fa2_lse(lse) if v.numel() == 0 else lse


def fa3_results(out: Tensor, lse: Tensor | None, v: Tensor) -> Any:
    """`out` alone, or with the LSE and the two scratch tensors that upstream returns."""
    return out if lse is None else (out, fa3_lse(lse, v), lse.new_empty(0), lse.new_empty(0))


def merge(outs: Tensor, lses: Tensor) -> tuple[Tensor, Tensor]:
    """Attention over all keys, from that over the parts along the first axis. `lses` lacks only the last axis."""
    lses = lses.masked_fill(lses == math.inf, -math.inf)  # both mean "no key"
    lse = lses.logsumexp(0)
    weights = torch.exp(lses - lse.masked_fill(lse == -math.inf, 0))[..., None]
    # A part with no key may hold anything.
    return (weights * outs.masked_fill(weights == 0, 0)).sum(0), lse


def empty_plan(cache_seqlens: Tensor) -> Tensor:
    """Scheduler metadata is opaque to callers, and offroad's kernels plan each call themselves."""
    return cache_seqlens.new_zeros(1, dtype=torch.int32)
