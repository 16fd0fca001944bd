"""Lowers torch's small operators to strided loops. A rule returns None to leave its operator to torch."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from offroad.ops._checks import FLOATS
from offroad.speedups.steps.trace import View

AXES = 4
_HALVES = (torch.bfloat16, torch.float16)
_INTEGERS = (torch.bool, torch.int8, torch.int16, torch.int32, torch.int64)
_OF_WHOLE_ROWS = {"sum", "softmax", "cumsum", "histc", "argsort", "stable_argsort", "topk", "unsorted_topk"}
_MOST_ONE_BY_ONE = 512  # items of a loop that has no vector form
_MOST_SUMMED_ROWS = 64  # torch sums more in a cascade, which loses less


class Loop(NamedTuple):
    kind: str  # of csrc/steps/problem.h
    in_floats: bool
    operands: tuple[View, ...]  # the result first, and all of one shape with AXES axes
    divisor: float = 1.0
    depth: int = 0
    step: int = 0
    wraps: bool = False


Loops = list[Loop] | None


def loop(kind: str, in_floats: bool, operands: Sequence[View], **more: Any) -> Loops:
    """Orders the axes as the result lies, and merges those that it can."""
    if any(x.dtype not in FLOATS and (x.dtype not in _INTEGERS) for x in operands):
        return None
    shape = operands[0].shape
    if 0 in shape:
        return []
    columns = list(zip(*(x.expanded(shape).strides for x in operands), strict=True))
    kept = len(shape) - (kind in _OF_WHOLE_ROWS)
    axes: list[tuple[int, tuple[int, ...]]] = []
    for axis in sorted((axis for axis in range(kept) if shape[axis] > 1), key=lambda axis: -columns[axis][0]):
        size, strides = shape[axis], columns[axis]
        if axes and axes[-1][1] == tuple(size * stride for stride in strides):
            size *= axes.pop()[0]
        axes.append((size, strides))
    axes += zip(shape[kept:], columns[kept:], strict=True)
    if len(axes) > AXES:
        return None
    sizes, rows = zip(*[(1, (0,) * len(operands))] * (AXES - len(axes)), *axes, strict=True)
    laid_out = tuple(x.laid_out(sizes, row) for x, row in zip(operands, zip(*rows, strict=True), strict=True))
    return [Loop(kind, in_floats, laid_out, **more)]


def chained(*parts: Loops) -> Loops:
    return None if None in parts else [each for part in parts for each in part or ()]


@functools.lru_cache(1024)
def _constant(value: Any, spelling: str, dtype: torch.dtype) -> View:
    """The spelling tells -0.0 from 0.0."""
    return View.of(
        torch.tensor(value, dtype=torch.float64 if type(value) is float else None, device="cpu").to(dtype)
    )


def operand(value: Any, dtype: torch.dtype) -> View:
    return value if type(value) is View else _constant(value, repr(value), dtype)


def _is_float(value: Any) -> bool:
    return value.dtype.is_floating_point if type(value) is View else type(value) is float


def _is_rounded_first(x: Any, dtype: torch.dtype) -> bool:
    """torch may round integers, and a tensor with no axes, to the result's dtype before it computes."""
    if type(x) is not View or x.dtype in (dtype, torch.bool, torch.int8):
        return False
    return not (x.shape and _is_float(x))


def _itemwise(kind: str, out: View, *inputs: Any, numbers: torch.dtype | None = None) -> Loops:
    """Computes in the result's dtype. A number is first rounded to that, unless `numbers` is another."""
    if any(type(x) not in (View, int, float, bool) for x in inputs):
        return None
    if not _is_float(out) and any(map(_is_float, inputs)):
        return None
    if kind != "copy" and out.dtype in _HALVES and any(_is_rounded_first(x, out.dtype) for x in inputs):
        return None
    return loop(kind, _is_float(out), [out, *(operand(x, numbers or out.dtype) for x in inputs)])


def copy(out: View, x: Any, *_: Any, **__: Any) -> Loops:
    if out.dtype is torch.bool and type(x) is View and _is_float(x):
        return _compare("ne", out, x, 0)
    return _itemwise("copy", out, x)


def _for(kind: str, floats: bool) -> Callable[..., Loops]:
    return lambda out, *inputs: _itemwise(kind, out, *inputs) if _is_float(out) == floats else None


def _sum_of_two(kind: str, out: View, a: Any, b: Any, alpha: Any = 1) -> Loops:
    return _itemwise(kind, out, a, b) if alpha == 1 else None


def _mul(out: View, a: Any, b: Any) -> Loops:
    return _itemwise("mul", out, a, b, numbers=torch.float32 if _is_float(out) and type(a) is View else None)


def _div(out: View, a: Any, b: Any, rounding_mode: str | None = None) -> Loops:
    numbers = torch.float32 if type(a) is View else None
    return None if rounding_mode else _itemwise("div", out, a, b, numbers=numbers)


def _compare(kind: str, out: View, a: Any, b: Any) -> Loops:
    """Only where torch would round neither side, but for a number."""
    if type(a) is not View or type(b) not in (View, int, float, bool):
        return None
    if not _is_float(a):
        is_exact = type(b) is View and (a.dtype is b.dtype or (a.shape and b.shape))
        is_exact = is_exact or (type(b) is not View and (a.dtype is torch.int64 or b in (0, 1)))
        return loop(kind, False, [out, a, operand(b, torch.int64)]) if is_exact and not _is_float(b) else None
    other = operand(b, a.dtype)
    return loop(kind, True, [out, a, other]) if other.dtype is a.dtype and out.dtype is torch.bool else None


def _pow(out: View, x: Any, exponent: Any) -> Loops:
    if type(x) is not View or type(exponent) is View or not _is_float(out):
        return None
    if exponent == 2:
        return _itemwise("mul", out, x, x)
    if exponent == 3 and x.dtype is out.dtype:  # torch rounds the square in bfloat16 alone
        square = View.new(torch.float32 if x.dtype is torch.float16 else x.dtype, x.shape)
        return chained(_itemwise("mul", square, x, x), _itemwise("mul", out, square, x))
    return _itemwise("rsqrt", out, x) if exponent == -0.5 else None


def _clamp(out: View, x: View, min: Any = None, max: Any = None) -> Loops:
    if View in (type(min), type(max)):  # which the result might overlap
        return None
    raised = [] if min is None else _itemwise("maximum", out, x, min)
    return chained(raised, [] if max is None else _itemwise("minimum", out, x if min is None else out, max))


def _where(out: View, condition: View, a: Any, b: Any) -> Loops:
    return _itemwise("where", out, condition, a, b)


def _bitwise_not(out: View, x: View) -> Loops:
    return _compare("eq", out, x, 0) if x.dtype is torch.bool else None


def _one_by_one(kind: str, out: View, x: View) -> Loops:
    return _itemwise(kind, out, x) if math.prod(out.shape) <= _MOST_ONE_BY_ONE else None


def _softplus(out: View, x: View, beta: Any = 1, threshold: Any = 20) -> Loops:
    return _one_by_one("softplus", out, x) if (beta, threshold) == (1, 20) else None


def _by_a_count(kind: str, out: View, a: Any, b: Any) -> Loops:
    if _is_float(out) or type(b) is not int or not 0 < b <= torch.iinfo(out.dtype).max:
        return None
    return _itemwise(kind, out, a, b)


def _shift_right(out: View, a: Any, b: Any) -> Loops:
    if type(b) is View and type(a) is View and a.dtype is b.dtype:
        return _itemwise("shift_right", out, a, b)
    return _by_a_count("shift_right", out, a, b)


def _reduce(
    is_mean: bool, out: View, x: View, dim: Any = None, keepdim: bool = False, dtype: Any = None
) -> Loops:
    if (
        not (x.shape and _is_float(x) and out.dtype in (x.dtype, torch.float32))
        or dim is None
        or len(dim) != 1
    ):
        return None
    axis = dim[0] % len(x.shape)
    count, divisor = x.shape[axis], float(x.shape[axis] if is_mean else 1)
    strides = (*out.strides[:axis], 0, *out.strides[axis + keepdim :])
    if count and axis == len(x.shape) - 1:
        return loop("sum", True, [out.laid_out(x.shape, strides), x], divisor=divisor)
    if not 0 < count <= _MOST_SUMMED_ROWS:
        return None
    first, step = x.resized(axis, 1), x.strides[axis] * x.dtype.itemsize
    operands = [out.laid_out(first.shape, strides), first]
    return loop("sum_rows", True, operands, divisor=divisor, depth=count, step=step)


def _softmax(out: View, x: View, dim: int, half_to_float: bool) -> Loops:
    return loop("softmax", True, [out, x]) if x.shape and dim in (-1, len(x.shape) - 1) else None


def _cumsum(out: View, x: View, dim: int, dtype: Any = None) -> Loops:
    if out.dtype not in (torch.int32, torch.int64) or not x.shape or math.prod(x.shape) > _MOST_ONE_BY_ONE:
        return None
    return loop("cumsum", False, [out.swapped(dim, -1), x.swapped(dim, -1)])


def _cat(out: View, tensors: list[View], dim: int = 0) -> Loops:
    axis, start, parts = dim % len(out.shape), 0, []
    for x in tensors:
        if 0 not in x.shape:
            parts.append(copy(out.laid_out(x.shape, out.strides, start * out.strides[axis]), x))
            start += x.shape[axis]
    return chained(*parts)


def _stack(out: View, tensors: list[View], dim: int = 0) -> Loops:
    axis = dim % len(out.shape)
    strides = (*out.strides[:axis], *out.strides[axis + 1 :])
    return chained(
        *(copy(out.laid_out(x.shape, strides, i * out.strides[axis]), x) for i, x in enumerate(tensors))
    )


# By operator, in place or not. A rule takes the result, and then the operator's arguments.
RULES: dict[str, Callable[..., Loops]] = {
    **dict.fromkeys(("clone", "_to_copy"), copy),
    "copy": lambda out, _, x, non_blocking=False: copy(out, x),
    "fill": lambda out, _, value: copy(out, value),
    "zero": lambda out, _: copy(out, 0),
    **{kind: functools.partial(_sum_of_two, kind) for kind in ("add", "sub")},
    "rsub": lambda out, a, b, alpha=1: _sum_of_two("sub", out, b, a, alpha),
    "mul": _mul,
    "div": _div,
    "reciprocal": lambda out, x: _div(out, 1.0, x),
    "pow": _pow,
    **{kind: functools.partial(_itemwise, kind) for kind in ("neg", "abs", "maximum", "minimum")},
    **{kind: _for(kind, floats=True) for kind in ("sqrt", "rsqrt", "exp", "tanh", "sigmoid", "silu")},
    "gelu": lambda out, x, approximate="none": _itemwise(
        "gelu" if approximate == "none" else "gelu_tanh", out, x
    ),
    "relu": lambda out, x: _clamp(out, x, 0),
    **dict.fromkeys(("clamp", "clamp_min"), _clamp),
    **{kind: functools.partial(_compare, kind) for kind in ("eq", "ne", "lt", "le", "gt", "ge")},
    **{kind: _for(kind, floats=False) for kind in ("bitwise_and", "bitwise_or", "bitwise_xor")},
    "bitwise_not": _bitwise_not,
    "where": _where,
    "masked_fill": lambda out, x, mask, value: _where(out, mask, value, x),
    "sum": functools.partial(_reduce, False),
    "mean": functools.partial(_reduce, True),
    "cat": _cat,
    "stack": _stack,
    **{kind: functools.partial(_one_by_one, kind) for kind in ("cos", "sin")},
    "softplus": _softplus,
    **{kind: functools.partial(_by_a_count, kind) for kind in ("floor_divide", "remainder")},
    **dict.fromkeys(("__rshift__", "bitwise_right_shift"), _shift_right),
    "_softmax": _softmax,
    "cumsum": _cumsum,
}
