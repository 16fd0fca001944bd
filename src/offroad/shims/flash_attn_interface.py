"""FlashAttention 3's functions.

`num_splits`, `pack_gqa`, `sm_margin`, `deterministic` and `scheduler_metadata` only tune a GPU launch.
"""

import warnings
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from offroad.catalog import versions
from offroad.ops.attention import attention
from offroad.shims import _call_site, _flash3
from offroad.shims._flash import (
    CACHE_NAMES,
    NAMES,
    descales,
    empty_plan,
    fa3_lse,
    fa3_results,
    split_heads,
    whole_cache,
)
from offroad.shims._flash3 import _flash_attn_backward, _flash_attn_forward, flash_attn_combine

__all__ = [
    "_flash_attn_backward",
    "_flash_attn_forward",
    "flash_attn_combine",
    "flash_attn_func",
    "flash_attn_qkvpacked_func",
    "flash_attn_varlen_func",
    "flash_attn_with_kvcache",
    "get_scheduler_metadata",
]
KERNELS, OLDER_KEYWORDS, OPERATORS = __all__, _flash3.OLDER_KEYWORDS, _flash3.OPERATORS


def _expects_lse(use: int | None, q: Tensor, is_packed: bool) -> bool:
    """The betas always returned (out, lse). A caller gets that unasked only if `out` alone makes no sense to it."""
    if versions.is_before("flash-attn-3", 3, 0):
        return True
    if use == 2 and getattr(q, "shape", ())[:1] != (2,):
        return True
    if is_packed and use == _call_site.FIRST_UNFLATTENED:  # packed tokens, put back in a batch
        return True
    if use == 2 or (is_packed and use == _call_site.FIRST):
        warnings.warn(
            "FlashAttention 3.0.0 returns one tensor, which this call splits along its first axis. "
            "If it expects (out, lse), run it with --as flash-attn-3==3.0.0b1",
            RuntimeWarning,
            stacklevel=3,
        )
    return False


def flash_attn_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    softmax_scale: float | None = None,
    causal: bool = False,
    qv: Tensor | None = None,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    window_size: Sequence[int] = (-1, -1),
    attention_chunk: int = 0,
    softcap: float = 0.0,
    num_splits: int = 1,
    pack_gqa: bool | None = None,
    deterministic: bool = False,
    sm_margin: int = 0,
    return_attn_probs: bool = False,
) -> Any:
    return_attn_probs = return_attn_probs or _expects_lse(_call_site.use(), q, is_packed=False)
    out, lse = attention(
        q, k, v, scale=softmax_scale, causal=causal, window=window_size, chunk=attention_chunk,
        softcap=softcap, qv=qv, return_lse=return_attn_probs, _names=NAMES,
        **descales(q, q_descale, k_descale, v_descale),
    )  # fmt: skip
    return (out, fa3_lse(lse, v)) if return_attn_probs else out


def flash_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    seqused_q: Tensor | None = None,
    seqused_k: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    qv: Tensor | None = None,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    window_size: Sequence[int] = (-1, -1),
    attention_chunk: int = 0,
    softcap: float = 0.0,
    num_splits: int = 1,
    pack_gqa: bool | None = None,
    deterministic: bool = False,
    sm_margin: int = 0,
    return_attn_probs: bool = False,
) -> Any:
    return_attn_probs = return_attn_probs or _expects_lse(_call_site.use(), q, is_packed=True)
    out, lse = attention(
        q, k, v, scale=softmax_scale, causal=causal, window=window_size, chunk=attention_chunk,
        softcap=softcap, qv=qv, cu_seqlens_q=cu_seqlens_q, seqlens_q=seqused_q, max_seqlen_q=max_seqlen_q,
        cu_seqlens_k=cu_seqlens_k, seqlens_k=seqused_k, max_seqlen_k=max_seqlen_k,
        return_lse=return_attn_probs, _names=NAMES, **descales(q, q_descale, k_descale, v_descale),
    )  # fmt: skip
    return (out, fa3_lse(lse, v)) if return_attn_probs else out


def flash_attn_qkvpacked_func(
    qkv: Tensor,
    softmax_scale: float | None = None,
    causal: bool = False,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    window_size: Sequence[int] = (-1, -1),
    attention_chunk: int = 0,
    softcap: float = 0.0,
    deterministic: bool = False,
    num_heads_q: int | None = None,
    sm_margin: int = 0,
    return_attn_probs: bool = False,
) -> Any:
    q, k, v = split_heads(qkv, num_heads_q)
    return flash_attn_func(
        q, k, v, softmax_scale, causal, None, q_descale, k_descale, v_descale, window_size, attention_chunk,
        softcap, return_attn_probs=return_attn_probs,
    )  # fmt: skip


def flash_attn_with_kvcache(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    k: Tensor | None = None,
    v: Tensor | None = None,
    qv: Tensor | None = None,
    rotary_cos: Tensor | None = None,
    rotary_sin: Tensor | None = None,
    cache_seqlens: Tensor | int | None = None,
    cache_batch_idx: Tensor | None = None,
    cache_leftpad: Tensor | None = None,
    page_table: Tensor | None = None,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k_new: Tensor | None = None,
    max_seqlen_q: int | None = None,
    rotary_seqlens: Tensor | None = None,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = (-1, -1),
    attention_chunk: int = 0,
    softcap: float = 0.0,
    rotary_interleaved: bool = True,
    scheduler_metadata: Tensor | None = None,
    num_splits: int = 0,
    pack_gqa: bool | None = None,
    sm_margin: int = 0,
    return_softmax_lse: bool = False,
) -> Any:
    if cache_seqlens is None:
        cache_seqlens = whole_cache(k_cache, k, page_table)
    if k is None:  # SGLang passes it on calls that append nothing, where upstream does not read it
        cu_seqlens_k_new = None
    out, lse = attention(
        q, k_cache, v_cache, scale=softmax_scale, causal=causal, window=window_size, chunk=attention_chunk,
        softcap=softcap, qv=qv, cu_seqlens_q=cu_seqlens_q, max_seqlen_q=max_seqlen_q,
        seqlens_k=cache_seqlens, leftpad_k=cache_leftpad, cache_rows=cache_batch_idx, page_table=page_table,
        k_new=k, v_new=v, cu_seqlens_new=cu_seqlens_k_new, rotary_cos=rotary_cos, rotary_sin=rotary_sin,
        rotary_offsets=None if rotary_cos is None else rotary_seqlens,
        rotary_interleaved=rotary_interleaved,
        return_lse=return_softmax_lse, _names=CACHE_NAMES, **descales(q, q_descale, k_descale, v_descale),
    )  # fmt: skip
    return fa3_results(out, lse, v_cache)


def get_scheduler_metadata(
    batch_size: int,
    max_seqlen_q: int,
    max_seqlen_k: int,
    num_heads_q: int,
    num_heads_kv: int,
    headdim: int,
    cache_seqlens: Tensor,
    qkv_dtype: torch.dtype = torch.bfloat16,
    headdim_v: int | None = None,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k_new: Tensor | None = None,
    cache_leftpad: Tensor | None = None,
    page_size: int | None = None,
    max_seqlen_k_new: int = 0,
    causal: bool = False,
    window_size: Sequence[int] = (-1, -1),
    attention_chunk: int = 0,
    has_softcap: bool = False,
    num_splits: int = 0,
    pack_gqa: bool | None = None,
    sm_margin: int = 0,
) -> Tensor:
    return empty_plan(cache_seqlens)
