"""Exact attention: dense, packed, cached and paged."""

from collections.abc import Sequence

import torch
from torch import Tensor

from offroad.ops._checks import Checks
from offroad.ops._dispatch import Op
from offroad.ops.attention import native, portable, triton, validate
from offroad.ops.attention.call import LONGEST, Call, empty_results, written

__all__ = ["attention"]

_op = Op(
    name="attention",
    call_type=Call,
    outputs=2,
    check_shapes=validate.check_shapes,
    check_values=validate.locate,
    empty_results=empty_results,
    portable=portable.run,
    native=native.kernel,
    triton=triton,
    writable=("k", "v"),
    written=written,
)


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    scale: float | None = None,
    causal: bool = False,
    window: Sequence[int] = (-1, -1),
    chunk: int = 0,
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    sinks: Tensor | None = None,
    qv: Tensor | None = None,
    cu_seqlens_q: Tensor | None = None,
    seqlens_q: Tensor | None = None,
    max_seqlen_q: int | None = None,
    cu_seqlens_k: Tensor | None = None,
    seqlens_k: Tensor | int | None = None,
    max_seqlen_k: int | None = None,
    leftpad_k: Tensor | None = None,
    cache_rows: Tensor | None = None,
    page_table: Tensor | None = None,
    k_new: Tensor | None = None,
    v_new: Tensor | None = None,
    cu_seqlens_new: Tensor | None = None,
    rotary_cos: Tensor | None = None,
    rotary_sin: Tensor | None = None,
    rotary_offsets: Tensor | None = None,
    rotary_interleaved: bool = True,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    return_lse: bool = False,
    _names: str = "",
) -> tuple[Tensor, Tensor | None]:
    """Attend from `q` (batch, tokens, heads, dim) to `k` and `v`. Returns (out, lse or None).

    Queries are aligned with the last keys of their sequence. With `k_new` and `v_new`, `k` and `v`
    are caches, and the new tokens are first written to them at `seqlens_k`. A query that sees no
    key gives zeros and an LSE of -inf. docs/ops.md describes every argument.
    """
    try:
        left, right = window
        left, right = int(left), 0 if causal else int(right)
    except (TypeError, ValueError, OverflowError):
        Checks(Call(q, k, v, names=f"left=window {_names}")).fail(
            "{left} must be two integers, (left, right)"
        )
    if isinstance(seqlens_k, int) and isinstance(q, Tensor):
        seqlens_k = _same_length(Call(q, k, v, cu_seqlens_q=cu_seqlens_q, names=_names), seqlens_k)

    # tuple.__new__ skips the named tuple's own constructor, which costs a tenth of a small call.
    fields = (
        q, k, v, qv, cu_seqlens_q, seqlens_q, cu_seqlens_k, seqlens_k, leftpad_k, cache_rows, page_table,
        k_new, v_new, cu_seqlens_new, rotary_cos, rotary_sin, rotary_offsets, alibi_slopes, sinks,
        q_descale, k_descale, v_descale,
        None if max_seqlen_q is None else int(max_seqlen_q),
        None if max_seqlen_k is None else int(max_seqlen_k),
        None if scale is None else float(scale),
        float(softcap), left, right, int(chunk), bool(rotary_interleaved), bool(return_lse), _names,
    )  # fmt: skip
    out, lse = _op(tuple.__new__(Call, fields))
    return out, lse if return_lse else None


def _same_length(call: Call, length: int) -> Tensor:
    if not 0 <= length <= LONGEST:
        Checks(call).fail(f"{{seqlens_k}} = {length} is {'negative' if length < 0 else 'out of range'}")
    return call.q.new_full((max(call.batch, 0),), length, dtype=torch.int32)
