"""kernels-community/vllm-flash-attn3: FlashAttention 3 with sinks, without chunks, and returning its LSE unasked."""

import sys
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from offroad.ops.attention import attention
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
from offroad.shims.flash_attn_interface import flash_attn_combine

__all__ = [
    "flash_attn_combine",
    "flash_attn_func",
    "flash_attn_interface",
    "flash_attn_qkvpacked_func",
    "flash_attn_varlen_func",
    "flash_attn_with_kvcache",
    "get_scheduler_metadata",
]

flash_attn_interface = sys.modules[__name__]  # upstream's root has the same names


def flash_attn_func(
    q: Tensor, k: Tensor, v: Tensor, softmax_scale: float | None = None, causal: bool = False,
    qv: Tensor | None = None, q_descale: Tensor | None = None, k_descale: Tensor | None = None,
    v_descale: Tensor | None = None, window_size: Sequence[int] = (-1, -1), softcap: float = 0.0,
    num_splits: int = 1, pack_gqa: bool | None = None, deterministic: bool = False, sm_margin: int = 0,
    s_aux: Tensor | None = None,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    out, lse = attention(
        q, k, v, scale=softmax_scale, causal=causal, window=window_size, softcap=softcap, qv=qv, sinks=s_aux,
        return_lse=True, _names=f"{NAMES} sinks=s_aux", **descales(q, q_descale, k_descale, v_descale),
    )  # fmt: skip
    return out, fa3_lse(lse, v)


def flash_attn_varlen_func(
    q: Tensor, k: Tensor, v: Tensor, cu_seqlens_q: Tensor, cu_seqlens_k: Tensor, max_seqlen_q: int,
    max_seqlen_k: int, seqused_q: Tensor | None = None, seqused_k: Tensor | None = None,
    softmax_scale: float | None = None, causal: bool = False, qv: Tensor | None = None,
    q_descale: Tensor | None = None, k_descale: Tensor | None = None, v_descale: Tensor | None = None,
    window_size: Sequence[int] = (-1, -1), softcap: float = 0.0, num_splits: int = 1,
    pack_gqa: bool | None = None, deterministic: bool = False, sm_margin: int = 0, s_aux: Tensor | None = None,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    out, lse = attention(
        q, k, v, scale=softmax_scale, causal=causal, window=window_size, softcap=softcap, qv=qv, sinks=s_aux,
        cu_seqlens_q=cu_seqlens_q, seqlens_q=seqused_q, max_seqlen_q=max_seqlen_q, cu_seqlens_k=cu_seqlens_k,
        seqlens_k=seqused_k, max_seqlen_k=max_seqlen_k, return_lse=True, _names=f"{NAMES} sinks=s_aux",
        **descales(q, q_descale, k_descale, v_descale),
    )  # fmt: skip
    return out, fa3_lse(lse, v)


def flash_attn_qkvpacked_func(
    qkv: Tensor, softmax_scale: float | None = None, causal: bool = False, q_descale: Tensor | None = None,
    k_descale: Tensor | None = None, v_descale: Tensor | None = None, window_size: Sequence[int] = (-1, -1),
    softcap: float = 0.0, deterministic: bool = False, num_heads_q: int | None = None,
) -> Tensor:  # fmt: skip
    q, k, v = split_heads(qkv, num_heads_q)
    scales = q_descale, k_descale, v_descale
    return flash_attn_func(q, k, v, softmax_scale, causal, None, *scales, window_size, softcap)[0]


def flash_attn_with_kvcache(
    q: Tensor, k_cache: Tensor, v_cache: Tensor, k: Tensor | None = None, v: Tensor | None = None,
    qv: Tensor | None = None, rotary_cos: Tensor | None = None, rotary_sin: Tensor | None = None,
    cache_seqlens: Tensor | int | None = None, cache_batch_idx: Tensor | None = None,
    cache_leftpad: Tensor | None = None, page_table: Tensor | None = None, cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k_new: Tensor | None = None, max_seqlen_q: int | None = None, rotary_seqlens: Tensor | None = None,
    q_descale: Tensor | None = None, k_descale: Tensor | None = None, v_descale: Tensor | None = None,
    softmax_scale: float | None = None, causal: bool = False, window_size: Sequence[int] = (-1, -1),
    softcap: float = 0.0, rotary_interleaved: bool = True, scheduler_metadata: Tensor | None = None,
    num_splits: int = 0, pack_gqa: bool | None = None, sm_margin: int = 0, return_softmax_lse: bool = False,
    s_aux: Tensor | None = None,
) -> Any:  # fmt: skip
    if cache_seqlens is None:
        cache_seqlens = whole_cache(k_cache, k, page_table)
    out, lse = attention(
        q, k_cache, v_cache, scale=softmax_scale, causal=causal, window=window_size, softcap=softcap, qv=qv,
        sinks=s_aux, cu_seqlens_q=cu_seqlens_q, max_seqlen_q=max_seqlen_q, seqlens_k=cache_seqlens,
        leftpad_k=cache_leftpad, cache_rows=cache_batch_idx, page_table=page_table, k_new=k, v_new=v,
        cu_seqlens_new=None if k is None else cu_seqlens_k_new, rotary_cos=rotary_cos, rotary_sin=rotary_sin,
        rotary_offsets=None if rotary_cos is None else rotary_seqlens, rotary_interleaved=rotary_interleaved,
        return_lse=return_softmax_lse, _names=f"{CACHE_NAMES} sinks=s_aux",
        **descales(q, q_descale, k_descale, v_descale),
    )  # fmt: skip
    return fa3_results(out, lse, v_cache)


def get_scheduler_metadata(
    batch_size: int, max_seqlen_q: int, max_seqlen_k: int, num_heads_q: int, num_heads_kv: int, headdim: int,
    cache_seqlens: Tensor, qkv_dtype: torch.dtype = torch.bfloat16, headdim_v: int | None = None,
    cu_seqlens_q: Tensor | None = None, cu_seqlens_k_new: Tensor | None = None,
    cache_leftpad: Tensor | None = None, page_size: int | None = None, max_seqlen_k_new: int = 0,
    causal: bool = False, window_size: Sequence[int] = (-1, -1), has_softcap: bool = False, num_splits: int = 0,
    pack_gqa: bool | None = None, sm_margin: int = 0,
) -> Tensor:  # fmt: skip
    return empty_plan(cache_seqlens)
