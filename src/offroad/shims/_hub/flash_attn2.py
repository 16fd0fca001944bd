"""kernels-community/flash-attn2. It has one form, whichever version of flash-attn is played."""

from typing import Any

from torch import Tensor

from offroad.shims._common import check_out, overwrite
from offroad.shims._extension import training_only
from offroad.shims._flash2 import (
    flash_attn_func,
    flash_attn_kvpacked_func,
    flash_attn_qkvpacked_func,
    flash_attn_varlen_func,
    flash_attn_varlen_kvpacked_func,
    flash_attn_varlen_qkvpacked_func,
    flash_attn_with_kvcache,
)
from offroad.shims._hub import flash_attn2_interface as flash_attn_interface

__all__ = [
    "bwd",
    "flash_attn_func",
    "flash_attn_interface",
    "flash_attn_kvpacked_func",
    "flash_attn_qkvpacked_func",
    "flash_attn_varlen_func",
    "flash_attn_varlen_kvpacked_func",
    "flash_attn_varlen_qkvpacked_func",
    "flash_attn_with_kvcache",
    "fwd",
    "fwd_kvcache",
    "varlen_bwd",
    "varlen_fwd",
]

bwd, varlen_bwd = training_only("flash-attn2's bwd"), training_only("flash-attn2's varlen_bwd")


def _into(out: Tensor | None, kernel: Any, q: Tensor, *args: Any, **kwargs: Any) -> list[Tensor]:
    if out is not None:
        check_out("out", out, q.shape, q.dtype, q.device)
    result, *rest = kernel(q, *args, **kwargs)
    return [result if out is None else overwrite(out, result), *rest]


def fwd(
    q: Tensor, k: Tensor, v: Tensor, out: Tensor | None = None, alibi_slopes: Tensor | None = None,
    p_dropout: float = 0.0, softmax_scale: float | None = None, is_causal: bool = False,
    window_size_left: int = -1, window_size_right: int = -1, softcap: float = 0.0, return_softmax: bool = False,
    gen: Any = None,
) -> list[Tensor]:  # fmt: skip
    return _into(
        out, flash_attn_interface._flash_attn_forward, q, k, v, p_dropout, softmax_scale, is_causal,
        window_size_left, window_size_right, softcap, alibi_slopes, return_softmax,
    )  # fmt: skip


def varlen_fwd(
    q: Tensor, k: Tensor, v: Tensor, cu_seqlens_q: Tensor, cu_seqlens_k: Tensor, out: Tensor | None = None,
    seqused_k: Tensor | None = None, leftpad_k: Tensor | None = None, block_table: Tensor | None = None,
    alibi_slopes: Tensor | None = None, max_seqlen_q: int = 0, max_seqlen_k: int = 0, p_dropout: float = 0.0,
    softmax_scale: float | None = None, zero_tensors: bool = False, is_causal: bool = False,
    window_size_left: int = -1, window_size_right: int = -1, softcap: float = 0.0, return_softmax: bool = False,
    gen: Any = None,
) -> list[Tensor]:  # fmt: skip
    return _into(
        out, flash_attn_interface._flash_attn_varlen_forward, q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q,
        max_seqlen_k, p_dropout, softmax_scale, is_causal, window_size_left, window_size_right, softcap,
        alibi_slopes, return_softmax, block_table, leftpad_k, seqused_k, zero_tensors,
    )  # fmt: skip


def fwd_kvcache(
    q: Tensor, kcache: Tensor, vcache: Tensor, k: Tensor | None = None, v: Tensor | None = None,
    seqlens_k: Tensor | None = None, rotary_cos: Tensor | None = None, rotary_sin: Tensor | None = None,
    cache_batch_idx: Tensor | None = None, leftpad_k: Tensor | None = None, block_table: Tensor | None = None,
    alibi_slopes: Tensor | None = None, out: Tensor | None = None, softmax_scale: float | None = None,
    is_causal: bool = False, window_size_left: int = -1, window_size_right: int = -1, softcap: float = 0.0,
    is_rotary_interleaved: bool = False, num_splits: int = 1,
) -> list[Tensor]:  # fmt: skip
    return _into(
        out, flash_attn_with_kvcache, q, kcache, vcache, k, v, rotary_cos, rotary_sin, seqlens_k, cache_batch_idx,
        leftpad_k, block_table, softmax_scale, is_causal, (window_size_left, window_size_right), softcap,
        is_rotary_interleaved, alibi_slopes, num_splits, return_softmax_lse=True,
    )  # fmt: skip
