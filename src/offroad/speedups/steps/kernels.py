"""Lowers products, attention and norms to offroad's kernels. A rule returns None to leave its operator to torch."""

import itertools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from offroad.ops._checks import FLOATS
from offroad.ops.attention import call as attention_call
from offroad.ops.linear import call as linear_call
from offroad.ops.norm import call as norm_call
from offroad.speedups.products import layers, routing
from offroad.speedups.steps import attention, loops
from offroad.speedups.steps.trace import View

# These hold views in place of tensors.
_LinearCall: Any = linear_call.Call
_AttentionCall: Any = attention_call.Call
_NormCall: Any = norm_call.Call

_MOST_ROWS_BY_COLUMNS = 64
_MOST_QUERIES = 16  # under a mask: more of them are a prefill, whose mask differs by row


class Call(NamedTuple):
    """`kernel(fields)`, or else `function(*args, **kwargs)`."""

    kernel: str
    fields: tuple[Any, ...]
    function: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    results: tuple[View | None, ...]
    op: torch._ops.OpOverload | None = None  # torch's, if the function is the bare form of one


Lowered = list[Call | loops.Loop] | None


def of_op(kernel: str, fields: tuple[Any, ...], *results: View | None) -> Call:
    return Call(kernel, fields, getattr(torch.ops.offroad, kernel).default, tuple(fields), {}, results)


def _as_rows(x: View) -> View | None:
    axes = [(size, stride) for size, stride in zip(x.shape[:-1], x.strides, strict=False) if size != 1]
    if any(outer[1] != size * stride for outer, (size, stride) in itertools.pairwise(axes)):
        return None
    return x.laid_out((math.prod(x.shape[:-1]), x.shape[-1]), (axes[-1][1] if axes else 0, x.strides[-1]))


def _suits_linear(x: View, weight: View) -> bool:
    rows = x.shape[-2]
    if not (x.dtype is weight.dtype and x.dtype in FLOATS) or 0 in x.shape or 0 in weight.shape:
        return False
    if weight.strides[-1] != 1:
        return weight.strides[-2] == 1 and rows <= _MOST_ROWS_BY_COLUMNS
    return rows * math.prod(weight.shape) < layers.LEAST_PRODUCTS or routing.is_faster(x.dtype, x.dtype, rows)


def _linear(out: View, x: View, weight: View, bias: View | None = None) -> Lowered:
    if not x.shape or len(weight.shape) != 2 or (bias is not None and bias.shape != weight.shape[:1]):
        return None
    rows, result = _as_rows(x), _as_rows(out)
    if rows is None or result is None or not _suits_linear(rows, weight):
        return None
    return [of_op("linear", _LinearCall(rows, weight, bias=bias), result)]


def _addmm(out: View, bias: View, a: View, b: View, beta: Any = 1, alpha: Any = 1) -> Lowered:
    return _linear(out, a, b.swapped(0, 1), bias) if beta == alpha == 1 else None


def _bmm(out: View, a: View, b: View) -> Lowered:
    if not _suits_linear(a, weight := b.swapped(1, 2)):
        return None
    return [Call("linear", _LinearCall(a, weight), torch.bmm, (a, b), {}, (out,))]


def _grouped_mm(
    out: View, a: View, b: View, offs: View | None = None, bias: Any = None, out_dtype: Any = None
) -> Lowered:
    if len(a.shape) != 2 or len(b.shape) != 3 or offs is None or bias is not None or out.dtype is not a.dtype:
        return None
    weight, share = b.swapped(1, 2), a.resized(0, -(-a.shape[0] // max(b.shape[0], 1)))
    if not _suits_linear(share, weight):
        return None
    return [of_op("linear", _LinearCall(a, weight, offsets=offs), out)]


def _masked_attention(
    out: View,
    q: View,
    k: View,
    v: View,
    mask: View,
    scale: Any,
    softcap: float = 0.0,
    left: int = -1,
    sinks: Any = None,
) -> Lowered:
    firsts, ends = (View.new(torch.int32, q.shape[:1]) for _ in range(2))
    inner = _AttentionCall(
        q,
        k,
        v,
        seqlens_k=ends,
        leftpad_k=firsts,
        sinks=sinks,
        scale=scale,
        softcap=softcap,
        left=left,
    )
    whole = mask.expanded((q.shape[0], q.shape[2], q.shape[1], k.shape[1]))
    args = (q, k, v, whole, scale, softcap, left, sinks)
    return [Call("masked_attention", (whole, firsts, ends, inner), attention.attend, args, {}, (out,))]


def _sdpa(
    out: View,
    q: View,
    k: View,
    v: View,
    attn_mask: View | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Lowered:
    is_plain = len(q.shape) == len(k.shape) == len(v.shape) == 4 and k.shape[:3] == v.shape[:3]
    if not is_plain or 0 in (*q.shape, *v.shape) or q.shape[0] != k.shape[0] or q.shape[1] % k.shape[1]:
        return None
    # The op aligns a causal mask with the last keys, and torch with the first.
    if dropout_p or q.dtype not in FLOATS or (is_causal and (attn_mask or q.shape[2] != k.shape[2])):
        return None
    q, k, v, out = (x.swapped(1, 2) for x in (q, k, v, out))
    result = View.new(out.dtype, out.shape)
    if attn_mask is None:
        fields = _AttentionCall(q, k, v, scale=scale, right=0 if is_causal else -1)
        calls: Lowered = [of_op("attention", fields, result)]
    elif attn_mask.dtype is torch.bool and q.shape[1] <= _MOST_QUERIES:
        calls = _masked_attention(result, q, k, v, attn_mask, scale)
    else:
        return None
    copied = loops.copy(out, result)
    return None if calls is None or copied is None else [*calls, *copied]


def _norm(
    centered: bool, out: View, x: View, shape: Any, weight: Any, bias: Any, eps: float | None
) -> Lowered:
    if len(shape) != 1 or 0 in x.shape or x.dtype not in FLOATS or eps is None or eps < 0:
        return None
    return [of_op("norm", _NormCall(x, weight, bias, eps=eps, centered=centered), out)]


def _layer_norm(
    out: View,
    x: View,
    shape: Any,
    weight: Any = None,
    bias: Any = None,
    eps: float = 1e-5,
    cudnn_enable: bool = True,
) -> Lowered:
    return _norm(True, out, x, shape, weight, bias, eps)


aten = torch.ops.aten

RULES: dict[Any, Callable[..., Lowered]] = {
    aten.linear.default: _linear,
    aten.mm.default: lambda out, a, b: _linear(out, a, b.swapped(0, 1)),
    aten.addmm.default: _addmm,
    aten.bmm.default: _bmm,
    aten._grouped_mm.default: _grouped_mm,
    aten.scaled_dot_product_attention.default: _sdpa,
    attention.masked_attention: _masked_attention,
    aten.layer_norm.default: _layer_norm,
    aten.rms_norm.default: lambda out, x, shape, weight=None, eps=None: _norm(
        False, out, x, shape, weight, None, eps
    ),
}


def run_together(*calls: tuple[Any, ...]) -> tuple[Tensor, ...]:
    return tuple(torch.ops.offroad.linear.default(*call) for call in calls)
