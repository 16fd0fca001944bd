"""FlashInfer's attention on the op's. Its LSE is in base 2, and has tokens first."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from offroad.base.errors import InputError
from offroad.ops._checks import FLOATS
from offroad.ops._indexing import sequence_of_tokens, take_rows
from offroad.ops._modes import plain_torch
from offroad.ops.attention import attention
from offroad.shims._common import check_out, overwrite, require
from offroad.shims.flashinfer import _masked
from offroad.shims.flashinfer._angles import frequencies, turned
from offroad.shims.flashinfer._batch import Batch, Scoring
from offroad.shims.flashinfer._tensors import FP8, check, saturated
from offroad.shims.flashinfer.utils import get_alibi_slopes

Result = Tensor | tuple[Tensor, Tensor]

_NAMES = "cu_seqlens_q=qo_indptr cu_seqlens_k=kv_indptr page_table=kv_indices leftpad_k=kv_indptr seqlens_k=kv_indptr"


def attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    batch: Batch,
    scoring: Scoring,
    *,
    dtype: torch.dtype | None = None,
    q_scale: float | None = None,
    k_scale: float | None = None,
    v_scale: float | None = None,
    head_scales: Sequence[Tensor | None] = (),
    sinks: Tensor | None = None,
    out: Tensor | None = None,
    lse: Tensor | None = None,
    return_lse: bool = False,
) -> Result:
    """`q` is (tokens, heads, dim). So are `k` and `v`, behind an axis of pages if the batch has them."""
    scoring.check()
    _check_tensors(q, k, v, batch)
    dtype = dtype or q.dtype
    check_results(q, v.shape[-1], dtype, out, lse)
    scale = q.shape[-1] ** -0.5 if scoring.sm_scale is None else float(scoring.sm_scale)
    for each in (q_scale, k_scale):
        scale *= 1 if each is None else float(each)

    factor: Tensor | float | None
    sums: Tensor | None
    q, factor = _dequantised(q, k.shape[-2], head_scales)
    if v_scale is not None and float(v_scale) != 1:
        factor = float(v_scale) * (1 if factor is None else factor)
    is_rotary = scoring.pos_encoding_mode == "ROPE_LLAMA"
    slopes = get_alibi_slopes(q.shape[1], q.device) if scoring.pos_encoding_mode == "ALIBI" else None
    # The op's ALiBi is symmetric, and upstream's keeps rising beyond the query.
    is_masked = batch.mask is not None or (slopes is not None and not scoring.causal)
    if sinks is not None and (is_masked or slopes is not None):
        raise NotImplementedError("offroad does not support sinks with a custom mask or ALIBI")
    if is_masked or is_rotary or not q.dtype == k.dtype == v.dtype:
        k, v, batch = _unpaged(k, v, batch, q.dtype)
    if is_rotary:
        q, k = _rotated(q, k, batch, scoring)
    if is_masked:
        with plain_torch(q.device.type):
            found, sums = _masked.attend(q, k, v, batch, scoring, scale, slopes)
    else:
        wants_lse = return_lse or lse is not None
        found, sums = on_the_op(q, k, v, batch, scoring, scale, wants_lse, slopes=slopes, sinks=sinks)
    found = saturated(found if factor is None else found.float() * factor, dtype)
    return results(found, None if sums is None else sums / math.log(2), out, lse, return_lse)


def check_results(q: Tensor, dim: int, dtype: torch.dtype, out: Tensor | None, lse: Tensor | None) -> None:
    if out is not None:
        check_out("out", out, (*q.shape[:2], dim), dtype, q.device)
    if lse is not None:
        check_out("lse", lse, q.shape[:2], torch.float32, q.device)


def results(
    found: Tensor, sums: Tensor | None, out: Tensor | None, lse: Tensor | None, return_lse: bool
) -> Result:
    found = found if out is None else overwrite(out, found)
    if sums is None:
        return found
    sums = sums.contiguous() if lse is None else overwrite(lse, sums)
    return (found, sums) if return_lse else found


def _check_tensors(q: Tensor, k: Tensor, v: Tensor, batch: Batch) -> None:
    check("q", q, ["tokens", "heads", "dim"], (*FLOATS, *FP8), batch.qo_indptr.device)
    check("k", k, [*k.shape[:-1], q.shape[2]], (*FLOATS, *FP8), q.device)
    check("v", v, [*k.shape[:-1], "dim"], (*FLOATS, *FP8), q.device)
    if 0 in (*q.shape[1:], *k.shape[-2:]) or q.shape[1] % k.shape[-2]:
        raise InputError(
            f"q has {q.shape[1]} heads of size {q.shape[2]}, which do not fit the {k.shape[-2]} heads of k"
        )


def _dequantised(q: Tensor, kv_heads: int, scales: Sequence[Tensor | None]) -> tuple[Tensor, Tensor | None]:
    """Takes the fp8 scales of each head of q, k and v. Returns the queries, and what multiplies the result."""
    if q.dtype not in FP8:
        if any(scale is not None for scale in scales):
            raise InputError(f"scales for each head apply to fp8 queries only, and q is {q.dtype}")
        return q, None
    if len(scales) not in (0, 3):
        raise InputError(f"fp8 queries take three more tensors, the scales of q, k and v, not {len(scales)}")
    q, factor, heads = q.float(), None, q.shape[1]
    for name, count, scale in zip("qkv", (heads, kv_heads, kv_heads), scales, strict=False):
        if scale is not None:
            check(f"scale_{name}", scale, [count], device=q.device)
            each = scale.float()[:, None].expand(count, heads // count).reshape(heads, 1)
            q, factor = (q, each) if name == "v" else (q * each, None)
    return q, factor


def _unpaged(k: Tensor, v: Tensor, batch: Batch, dtype: torch.dtype) -> tuple[Tensor, Tensor, Batch]:
    """A copy of the batch's pages alone, one after another. A cache is far larger than what one call reads."""
    if batch.pages is None:
        require(batch.kv_indptr <= len(k), f"kv_indptr runs past the {len(k)} tokens of k")
        return k.to(dtype), v.to(dtype), batch
    slot = torch.arange(len(batch.pages), device=k.device) * k.shape[1]
    pages = torch.where((slot >= batch.kv_indptr[0]) & (slot < batch.kv_indptr[-1]), batch.pages, 0)
    require((pages >= 0) & (pages < len(k)), f"kv_indices names a page outside the cache's {len(k)}")

    def copied(cache: Tensor) -> Tensor:
        raw = cache.view(torch.uint8) if cache.dtype in FP8 else cache  # fp8 has few kernels of its own
        return raw.index_select(0, pages).view(cache.dtype).flatten(0, 1).to(dtype)

    return copied(k), copied(v), batch._replace(pages=None)


def _query_shifts(q: Tensor, batch: Batch) -> tuple[Tensor, Tensor]:
    """Each query's index in its sequence, and how many more keys than queries that has."""
    sequence, index, _ = sequence_of_tokens(batch.qo_indptr, len(q))
    return index, take_rows(batch.kv_lens - batch.qo_indptr.diff(), sequence)


def _rotated(q: Tensor, k: Tensor, batch: Batch, scoring: Scoring) -> tuple[Tensor, Tensor]:
    scale = 1.0 if scoring.rope_scale is None else scoring.rope_scale
    rates = frequencies(q, None, scale, 1e4 if scoring.rope_theta is None else scoring.rope_theta)
    index, shift = _query_shifts(q, batch)
    return turned(q, index + shift, rates), turned(k, sequence_of_tokens(batch.kv_indptr, len(k))[1], rates)


def on_the_op(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    batch: Batch,
    scoring: Scoring,
    scale: float | None,
    wants_lse: bool,
    *,
    slopes: Tensor | None = None,
    sinks: Tensor | None = None,
    qv: Tensor | None = None,
) -> tuple[Tensor, Tensor | None]:
    """The result, and its LSE in base e."""
    if batch.pages is None:
        keys = {"cu_seqlens_k": batch.kv_indptr, "seqlens_k": batch.kv_lens}
    else:
        # The list of pages is a table of one row, and each sequence a slice of it. So no table is built.
        starts = batch.kv_indptr[:-1]
        keys = {
            "page_table": batch.pages[None],
            "cache_rows": torch.zeros_like(starts),
            "leftpad_k": starts,
            "seqlens_k": starts + batch.kv_lens,
        }
    out, lse = attention(
        q, k, v, qv=qv, scale=scale, causal=scoring.causal, window=(max(scoring.window_left, -1), -1),
        softcap=scoring.logits_soft_cap or 0, alibi_slopes=slopes, sinks=sinks, cu_seqlens_q=batch.qo_indptr,
        max_seqlen_q=batch.most_queries, max_seqlen_k=batch.most_keys, return_lse=wants_lse, _names=_NAMES,
        **keys,  # type: ignore[arg-type]
    )  # fmt: skip
    if lse is None or slopes is None:
        return out, None if lse is None else lse.T
    # Upstream measures a key from the query's index, and the op from its position.
    return out, lse.T + _query_shifts(q, batch)[1][:, None] * slopes
