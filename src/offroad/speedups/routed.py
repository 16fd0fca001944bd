"""torch's operators that offroad's ops outrun in any dtype: stacked experts, and attention without a mask."""

from typing import Any

import torch
from torch import Tensor

from offroad.base import options, report
from offroad.ops import _extension
from offroad.ops.attention import call as attention_call
from offroad.ops.attention import native as native_attention
from offroad.ops.linear import call as linear_call
from offroad.ops.linear import native as native_linear
from offroad.speedups.products import routing

_ROW_ALIGNMENT = 16  # bytes: torch refuses operands whose rows lack it, and pads the result's
_MOST_ROWS_BY_COLUMNS = 64
_LEAST_KEYS, _LEAST_QUERIES, _FEW_QUERIES = 64, 32, 8


def _run(op: str, kernel: Any, call: Any) -> tuple[Tensor, ...] | None:
    results = kernel.run(call) if options.backend != "portable" else None
    if type(results) is not tuple:
        return None
    report.count((op, "native", "cpu"))
    return results


def grouped_mm(
    a: Tensor, b: Tensor, offs: Tensor | None = None, bias: Any = None, out_dtype: Any = None
) -> Tensor | None:
    if _extension.module is None or offs is None or bias is not None or out_dtype not in (None, a.dtype):
        return None
    if (a.dim(), b.dim(), b.dtype, offs.dtype) != (2, 3, a.dtype, torch.int32) or 0 in (*a.shape, *b.shape):
        return None
    strides = (a.stride(0), max(b.stride()[1:]), b.shape[2])
    if a.stride(1) != 1 or any(stride * a.itemsize % _ROW_ALIGNMENT for stride in strides):
        return None
    rows = -(-len(a) // len(b))
    if not routing.is_faster(a.dtype, a.dtype, rows) or (b.stride(1) != 1 and rows > _MOST_ROWS_BY_COLUMNS):
        return None
    results = _run("linear", native_linear.kernel, linear_call.Call(a, b.mT, offsets=offs))
    return results and results[0]  # type: ignore[return-value]


def by_the_attention_op(
    q: Tensor, k: Tensor, v: Tensor, is_causal: bool, scale: float | None
) -> tuple[Tensor, Tensor] | None:
    """The output and the log-sum-exp, in the layouts of torch's own."""
    # The op aligns a causal mask with the last keys, and torch with the first. torch scales the mask too.
    if is_causal and (q.shape[2] != k.shape[2] or (scale is not None and scale <= 0)):
        return None
    tokens_first: Any = (x.transpose(1, 2) for x in (q, k, v))
    call = attention_call.Call(*tokens_first, scale=scale, right=0 if is_causal else -1, return_lse=True)  # type: ignore[misc]
    if (results := _run("attention", native_attention.kernel, call)) is None:
        return None
    result, out = results[0].transpose(1, 2), torch.empty_like(q)
    lse = results[1].new_empty(results[1].mT.shape).mT.copy_(results[1])
    return result if result.stride() == out.stride() else out.copy_(result), lse


def are_heads(q: Tensor, k: Tensor, v: Tensor) -> bool:
    return (
        q.dim() == k.dim() == 4
        and k.shape == v.shape
        and q.dtype is k.dtype is v.dtype
        and (len(q), q.shape[3]) == (len(k), k.shape[3])
        and k.numel() > 0
        and q.shape[1] % k.shape[1] == 0
    )


def scaled_dot_product_flash_attention_for_cpu(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    attn_mask: Tensor | None = None,
    scale: float | None = None,
) -> tuple[Tensor, Tensor] | None:
    """For float32, and for half precision that torch has matrix products for."""
    if dropout_p or attn_mask is not None or not are_heads(q, k, v) or k.shape[2] < _LEAST_KEYS:
        return None
    if _extension.module is None or _extension.module.active_isa() not in ("avx2", "avx512"):
        return None
    if q.dtype is torch.float32:
        is_faster = q.shape[2] >= _LEAST_QUERIES or q.shape[1] > k.shape[1]
    else:
        has_products = _extension.module.active_isa() == "avx512" and _extension.module.has_bf16_products()
        is_faster = q.shape[2] <= _FEW_QUERIES or (has_products and q.dtype is torch.bfloat16)
    return by_the_attention_op(q, k, v, is_causal, scale) if is_faster and q.numel() else None
