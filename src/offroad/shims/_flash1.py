"""FlashAttention 1's functions. Causal masks are aligned at the top left."""

from typing import Any

from torch import Tensor

from offroad.ops.attention import attention
from offroad.shims._flash import NAMES, fa2_lse, refuse_dropout, unpack
from offroad.shims._flash2_older import padded_lse
from offroad.shims._top_left import top_left_attention


def flash_attn_unpadded_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float,
    softmax_scale: float | None = None,
    causal: bool = False,
    return_attn_probs: bool = False,
    deterministic: bool = False,
) -> Any:
    refuse_dropout(dropout_p)
    kernel: Any = top_left_attention if causal else attention
    out, lse = kernel(
        q, k, v, scale=softmax_scale, cu_seqlens_q=cu_seqlens_q, cu_seqlens_k=cu_seqlens_k,
        max_seqlen_q=max_seqlen_q, max_seqlen_k=max_seqlen_k, return_lse=return_attn_probs, _names=NAMES,
    )  # fmt: skip
    if not return_attn_probs:
        return out
    return out, padded_lse(fa2_lse(lse), cu_seqlens_q, max_seqlen_q), out.new_empty(0)


def flash_attn_unpadded_kvpacked_func(
    q: Tensor,
    kv: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float,
    softmax_scale: float | None = None,
    causal: bool = False,
    return_attn_probs: bool = False,
    deterministic: bool = False,
) -> Any:
    k, v = unpack("kv", kv, 4)
    return flash_attn_unpadded_func(
        q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, dropout_p, softmax_scale, causal,
        return_attn_probs,
    )  # fmt: skip


def flash_attn_unpadded_qkvpacked_func(
    qkv: Tensor,
    cu_seqlens: Tensor,
    max_seqlen: int,
    dropout_p: float,
    softmax_scale: float | None = None,
    causal: bool = False,
    return_attn_probs: bool = False,
    deterministic: bool = False,
) -> Any:
    q, k, v = unpack("qkv", qkv, 4)
    return flash_attn_unpadded_func(
        q,
        k,
        v,
        cu_seqlens,
        cu_seqlens,
        max_seqlen,
        max_seqlen,
        dropout_p,
        softmax_scale,
        causal,
        return_attn_probs,
    )


def flash_attn_func(
    qkv: Tensor,
    cu_seqlens: Tensor,
    dropout_p: float,
    max_s: int,
    softmax_scale: float | None = None,
    causal: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    return flash_attn_unpadded_qkvpacked_func(
        qkv, cu_seqlens, max_s, dropout_p, softmax_scale, causal, return_attn_probs
    )
