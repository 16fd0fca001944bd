"""FlashAttention 2's functions, in their newest form.

`deterministic`, `num_splits` and `zero_tensors` cannot change a result here.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from offroad.catalog import versions
from offroad.ops.attention import attention
from offroad.shims._common import refuse
from offroad.shims._flash import CACHE_NAMES, NAMES, fa2_lse, refuse_dropout, unpack, whole_cache
from offroad.shims._flash_backward import differentiate
from offroad.shims._top_left import top_left_attention

_NAMES = f"{NAMES} page_table=block_table"
_CACHE_NAMES = f"{CACHE_NAMES} page_table=block_table"
_QKV_NAMES = f"{NAMES} q=qkv cu_seqlens_q=cu_seqlens max_seqlen_q=max_seqlen"
_KV_NAMES = f"{NAMES} k=kv v=kv"


def _kernel(causal: bool) -> Callable[..., tuple[Tensor, Tensor | None]]:
    return top_left_attention if causal and versions.is_before("flash-attn", 2, 1) else attention


def _attend(
    qkv: Sequence[Tensor],
    dropout_p: float,
    softmax_scale: float | None,
    causal: bool,
    window_size: Sequence[int],
    softcap: float,
    alibi_slopes: Tensor | None,
    return_attn_probs: bool,
    names: str = _NAMES,
    **layout: Any,
) -> Any:
    refuse_dropout(dropout_p)
    out, lse = _kernel(causal)(
        *qkv, scale=softmax_scale, causal=causal, window=window_size, softcap=softcap,
        alibi_slopes=alibi_slopes, return_lse=return_attn_probs, _names=names, **layout,
    )  # fmt: skip
    # Without dropout, upstream's matrix of probabilities is empty too.
    return (out, fa2_lse(lse), out.new_empty(0)) if return_attn_probs else out


def _unused_rng_state(like: Tensor) -> Tensor:
    return like.new_zeros(2, dtype=torch.int64)


def flash_attn_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    return _attend(
        (q, k, v), dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, return_attn_probs
    )


def flash_attn_qkvpacked_func(
    qkv: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    return _attend(
        unpack("qkv", qkv, 5),
        dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, return_attn_probs, _QKV_NAMES,
    )  # fmt: skip


def flash_attn_kvpacked_func(
    q: Tensor,
    kv: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    return _attend(
        (q, *unpack("kv", kv, 5)),
        dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, return_attn_probs, _KV_NAMES,
    )  # fmt: skip


def flash_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    block_table: Tensor | None = None,
) -> Any:
    return _attend(
        (q, k, v), dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, return_attn_probs,
        cu_seqlens_q=cu_seqlens_q, cu_seqlens_k=cu_seqlens_k, max_seqlen_q=max_seqlen_q,
        max_seqlen_k=max_seqlen_k, page_table=block_table,
    )  # fmt: skip


def flash_attn_varlen_qkvpacked_func(
    qkv: Tensor,
    cu_seqlens: Tensor,
    max_seqlen: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    return _attend(
        unpack("qkv", qkv, 4),
        dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, return_attn_probs, _QKV_NAMES,
        cu_seqlens_q=cu_seqlens, cu_seqlens_k=cu_seqlens, max_seqlen_q=max_seqlen, max_seqlen_k=max_seqlen,
    )  # fmt: skip


def flash_attn_varlen_kvpacked_func(
    q: Tensor,
    kv: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    return _attend(
        (q, *unpack("kv", kv, 4)),
        dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, return_attn_probs, _KV_NAMES,
        cu_seqlens_q=cu_seqlens_q, cu_seqlens_k=cu_seqlens_k, max_seqlen_q=max_seqlen_q,
        max_seqlen_k=max_seqlen_k,
    )  # fmt: skip


def flash_attn_with_kvcache(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    k: Tensor | None = None,
    v: Tensor | None = None,
    rotary_cos: Tensor | None = None,
    rotary_sin: Tensor | None = None,
    cache_seqlens: Tensor | int | None = None,
    cache_batch_idx: Tensor | None = None,
    cache_leftpad: Tensor | None = None,
    block_table: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = (-1, -1),
    softcap: float = 0.0,
    rotary_interleaved: bool = True,
    alibi_slopes: Tensor | None = None,
    num_splits: int = 0,
    return_softmax_lse: bool = False,
) -> Any:
    if cache_seqlens is None:
        cache_seqlens = whole_cache(k_cache, k, block_table)
    # Past 13 keywords Python builds a dict for the call, which is a tenth of a short decode.
    attend = attention
    if rotary_cos is not None or rotary_sin is not None:
        attend = partial(
            attention, rotary_cos=rotary_cos, rotary_sin=rotary_sin, rotary_interleaved=rotary_interleaved
        )
    out, lse = attend(
        q, k_cache, v_cache, scale=softmax_scale, causal=causal, window=window_size, softcap=softcap,
        alibi_slopes=alibi_slopes, seqlens_k=cache_seqlens, leftpad_k=cache_leftpad,
        cache_rows=cache_batch_idx, page_table=block_table, k_new=k, v_new=v, return_lse=return_softmax_lse,
        _names=_CACHE_NAMES,
    )  # fmt: skip
    return (out, fa2_lse(lse)) if return_softmax_lse else out


def _flash_attn_forward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dropout_p: float,
    softmax_scale: float,
    causal: bool,
    window_size_left: int,
    window_size_right: int,
    softcap: float,
    alibi_slopes: Tensor | None,
    return_softmax: bool,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    refuse(return_softmax=bool(return_softmax))  # upstream allows it with dropout alone
    window = (window_size_left, window_size_right)
    out, lse, probabilities = _attend(
        (q, k, v), dropout_p, softmax_scale, causal, window, softcap, alibi_slopes, True
    )
    return out, lse, probabilities, _unused_rng_state(q)


def _flash_attn_varlen_forward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float,
    softmax_scale: float,
    causal: bool,
    window_size_left: int = -1,
    window_size_right: int = -1,
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    return_softmax: bool = False,
    block_table: Tensor | None = None,
    leftpad_k: Tensor | None = None,
    seqused_k: Tensor | None = None,
    zero_tensors: bool = False,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    refuse(return_softmax=bool(return_softmax))
    window = (window_size_left, window_size_right)
    out, lse, probabilities = _attend(
        (q, k, v), dropout_p, softmax_scale, causal, window, softcap, alibi_slopes, True,
        cu_seqlens_q=cu_seqlens_q, cu_seqlens_k=cu_seqlens_k, max_seqlen_q=max_seqlen_q,
        max_seqlen_k=max_seqlen_k, page_table=block_table, leftpad_k=leftpad_k, seqlens_k=seqused_k,
    )  # fmt: skip
    return out, lse, probabilities, _unused_rng_state(q)


def _differentiate(
    dout: Tensor,
    qkv: Sequence[Tensor],
    out: Tensor,
    softmax_lse: Tensor,
    targets: Sequence[Tensor | None],
    **options: Any,
) -> Tensor:
    attend = partial(_kernel(options["causal"]), _names=_NAMES, **options)
    return differentiate(attend, dout, qkv, out, softmax_lse, targets)


def _flash_attn_backward(
    dout: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    softmax_lse: Tensor,
    dq: Tensor | None,
    dk: Tensor | None,
    dv: Tensor | None,
    dropout_p: float,
    softmax_scale: float,
    causal: bool,
    window_size_left: int,
    window_size_right: int,
    softcap: float,
    alibi_slopes: Tensor | None,
    deterministic: bool,
    rng_state: Tensor | None = None,
) -> Tensor:
    refuse_dropout(dropout_p)
    return _differentiate(
        dout, (q, k, v), out, softmax_lse, (dq, dk, dv), scale=softmax_scale, causal=causal,
        window=(window_size_left, window_size_right), softcap=softcap, alibi_slopes=alibi_slopes,
    )  # fmt: skip


def _flash_attn_varlen_backward(
    dout: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    softmax_lse: Tensor,
    dq: Tensor | None,
    dk: Tensor | None,
    dv: Tensor | None,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float,
    softmax_scale: float,
    causal: bool,
    window_size_left: int,
    window_size_right: int,
    softcap: float,
    alibi_slopes: Tensor | None,
    deterministic: bool,
    rng_state: Tensor | None = None,
    zero_tensors: bool = False,
) -> Tensor:
    refuse_dropout(dropout_p)
    return _differentiate(
        dout, (q, k, v), out, softmax_lse, (dq, dk, dv), scale=softmax_scale, causal=causal,
        window=(window_size_left, window_size_right), softcap=softcap, alibi_slopes=alibi_slopes,
        cu_seqlens_q=cu_seqlens_q, cu_seqlens_k=cu_seqlens_k, max_seqlen_q=max_seqlen_q,
        max_seqlen_k=max_seqlen_k,
    )  # fmt: skip
