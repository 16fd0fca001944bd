"""FlashAttention 4's functions, as in 4.0.0b43. Both return (out, lse or None)."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from offroad.ops.attention import attention
from offroad.shims._common import refuse
from offroad.shims._flash import NAMES, fa3_lse

__all__ = ["flash_attn_func", "flash_attn_varlen_func"]

# The later arguments, whose order changes between betas.
_TUNING = {
    *("num_splits", "pack_gqa", "deterministic", "config", "seqlen_k_per_split"),
    *("scheduler_metadata", "disable_scheduler_metadata", "gather_bwd_recompute_p", "gather_bwd_token_chunk"),
}
_UNSUPPORTED = {
    *("score_mod", "score_mod_bwd", "mask_mod", "aux_tensors", "aux_scalars", "scales"),
    *("block_sparse_tensors", "block_sparse_tensors_bwd"),
}


def flash_attn_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    qv: Tensor | None = None,
    gather_kv_indices: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int | None] = (None, None),
    learnable_sink: Tensor | None = None,
    softcap: float = 0.0,
    *,
    return_lse: bool = False,
    **later: Any,
) -> tuple[Tensor, Tensor | None]:
    return flash_attn_varlen_func(
        q, k, v, qv, gather_kv_indices=gather_kv_indices, softmax_scale=softmax_scale, causal=causal,
        window_size=window_size, learnable_sink=learnable_sink, softcap=softcap, return_lse=return_lse, **later,
    )  # fmt: skip


def flash_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    qv: Tensor | None = None,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k: Tensor | None = None,
    max_seqlen_q: int | None = None,
    max_seqlen_k: int | None = None,
    min_seqlen_k: int | None = None,
    seqused_q: Tensor | None = None,
    seqused_k: Tensor | None = None,
    gather_kv_indices: Tensor | None = None,
    page_table: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int | None] = (None, None),
    learnable_sink: Tensor | None = None,
    softcap: float = 0.0,
    *,
    return_lse: bool = False,
    **later: Any,
) -> tuple[Tensor, Tensor | None]:
    """`min_seqlen_k` is a hint to the kernel, and has no effect."""
    if unknown := sorted(later.keys() - _TUNING - _UNSUPPORTED):
        raise TypeError(f"FlashAttention 4 has no argument {unknown[0]!r}")
    refuse(gather_kv_indices=gather_kv_indices, **{name: later.get(name) for name in _UNSUPPORTED})
    # Upstream keeps the LSE for its backward pass, and so returns it then too.
    has_backward = torch.is_grad_enabled() and any(getattr(x, "requires_grad", False) for x in (q, k, v))
    out, lse = attention(
        q, k, v, qv=qv, scale=softmax_scale, causal=causal, sinks=learnable_sink, softcap=softcap or 0.0,
        window=[-1 if side is None else side for side in window_size], cu_seqlens_q=cu_seqlens_q,
        cu_seqlens_k=cu_seqlens_k, max_seqlen_q=max_seqlen_q, max_seqlen_k=max_seqlen_k, seqlens_q=seqused_q,
        seqlens_k=seqused_k, page_table=page_table, return_lse=return_lse or has_backward,
        _names=f"{NAMES} sinks=learnable_sink",
    )  # fmt: skip
    return out, None if lse is None else fa3_lse(lse, v)
