"""Lowers the operators that read or write by indices, or make them, to loops. Experts are routed by these."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from offroad.speedups.steps.loops import Loops, chained, copy, loop, operand
from offroad.speedups.steps.trace import View

_INDICES = (torch.int32, torch.int64)
_MOST_RANKED = 1024  # in a row: torch has faster ways for long ones
_ANY_DEPTH = 2**62

Indices = Sequence[View | None]


def _without_steps(x: View, axis: int, shape: Sequence[int]) -> View:
    return x.laid_out(shape, [stride * (other != axis) for other, stride in enumerate(x.strides)])


def _moved(gathers: bool, table: View, items: View, index: View, depth: int, step: int, wraps: bool) -> Loops:
    """`table` is laid out as `items` is shaped, and each index moves it `step` bytes."""
    if table.dtype is not items.dtype or index.dtype not in _INDICES:
        return None
    if not gathers and table.memory in (items.memory, index.memory):
        return None
    kind, operands = ("gather", [items, table]) if gathers else ("scatter", [table, items])
    return loop(kind, False, [*operands, index], depth=depth, step=step, wraps=wraps)


def _along(gathers: bool, x: View, dim: int, index: View, items: View) -> Loops:
    """With an index for each item."""
    if not x.shape or not len(x.shape) == len(index.shape) == len(items.shape):
        return None
    axis = dim % len(x.shape)
    table, step = _without_steps(x, axis, items.shape), x.strides[axis] * x.dtype.itemsize
    return _moved(gathers, table, items, index, x.shape[axis], step, wraps=False)


def _indexed(gathers: bool, x: View, indices: Indices, items: View, wraps: bool = True) -> Loops:
    """As `x[indices]`, where the indexed axes are neighbours."""
    given = {axis: index for axis, index in enumerate(indices) if index is not None}
    if not given or any(index.dtype not in _INDICES for index in given.values()):
        return None
    first, end = min(given), max(given) + 1
    if end - first != len(given):
        return None
    shape = tuple(torch.broadcast_shapes(*(index.shape for index in given.values())))
    steps = [x.strides[axis] * x.dtype.itemsize for axis in given]
    located: list[Loops] = []
    index, depth, step = given[first], x.shape[first], steps[0]
    if len(given) > 1:
        index, depth, step = View.new(torch.int64, shape), _ANY_DEPTH, 1
        for (axis, each), size in zip(given.items(), steps, strict=True):
            operands = [index, index if located else operand(0, torch.int64), each]
            located.append(loop("locate", False, operands, depth=x.shape[axis], step=size, wraps=wraps))
    whole = (*x.shape[:first], *shape, *x.shape[end:])
    if len(items.shape) > len(whole):
        return None
    table = x.laid_out(whole, (*x.strides[:first], *[0] * len(shape), *x.strides[end:]))
    spread = index.laid_out(whole, (*[0] * first, *index.expanded(shape).strides, *[0] * len(x.shape[end:])))
    return chained(*located, _moved(gathers, table, items.expanded(whole), spread, depth, step, wraps))


def _slices(gathers: bool, x: View, dim: int, index: View, items: View) -> Loops:
    if len(index.shape) != 1 or len(items.shape) != len(x.shape) or not x.shape:
        return None
    return _indexed(gathers, x, [*[None] * (dim % len(x.shape)), index], items, wraps=False)


def _writing(out: View, x: View, written: Loops) -> Loops:
    return chained([] if out is x else copy(out, x), written)


def _index_put(out: View, x: View, indices: Indices, values: View, accumulate: bool = False) -> Loops:
    # With more axes, which of two equal indices wins would depend on their layout.
    if accumulate or any(index is not None and len(index.shape) > 1 for index in indices):
        return None
    return _writing(out, x, _indexed(False, out, indices, values))


def _scatter(out: View, x: View, dim: int, index: View, source: Any, reduce: Any = None) -> Loops:
    if reduce is not None or type(source) not in (View, int, float, bool):
        return None
    if type(source) is not View:
        source = operand(source, x.dtype).expanded(index.shape)
    if len(source.shape) != len(index.shape):
        return None
    return _writing(out, x, _along(False, out, dim, index, source.laid_out(index.shape, source.strides)))


def _ranked(kind: str, out: tuple[View, View], x: View, dim: int, descending: bool) -> Loops:
    if not x.shape or x.shape[dim] > _MOST_RANKED:
        return None
    if 0 in out[0].shape:
        return []
    values, places, x = (each.swapped(dim, -1) for each in (*out, x))
    dtype = torch.float32 if x.dtype.is_floating_point else torch.int64
    keys = x if x.dtype is dtype else View.new(dtype, x.shape)
    operands = [places.laid_out(x.shape, places.strides), keys]
    return chained(
        [] if keys is x else copy(keys, x),
        loop(kind, dtype.is_floating_point, operands, depth=places.shape[-1], step=-1 if descending else 1),
        _along(True, x, -1, places, values),
    )


def _sort(
    out: tuple[View, View], x: View, dim: int = -1, descending: bool = False, stable: Any = None
) -> Loops:
    return _ranked("stable_argsort" if stable else "argsort", out, x, dim, descending)


def _topk(
    out: tuple[View, View], x: View, k: int, dim: int = -1, largest: bool = True, sorted: bool = True
) -> Loops:
    return _ranked("topk" if sorted else "unsorted_topk", out, x, dim, largest)


def _histc(out: View, x: View, bins: int = 100, min: Any = 0, max: Any = 0) -> Loops:
    """Only between whole numbers, where float32 has no doubt about an edge."""
    is_plain = type(min) is type(max) is int and -(2**24) < min < max < 2**24
    if (
        not is_plain
        or x.dtype is not torch.float32
        or len(x.shape) != 1
        or not 0 < x.shape[0] <= _MOST_RANKED
    ):
        return None
    operands = [out.laid_out(x.shape, out.strides), x, operand(min, x.dtype), operand(max, x.dtype)]
    return loop("histc", True, operands, depth=bins)


# As those of `loops`.
RULES: dict[str, Callable[..., Loops]] = {
    "index": lambda out, x, indices: _indexed(True, x, indices, out),
    "embedding": lambda out, x, index, *_: _indexed(True, x, [index], out, wraps=False),
    "index_select": lambda out, x, dim, index: _slices(True, x, dim, index, out),
    "gather": lambda out, x, dim, index, sparse_grad=False: _along(True, x, dim, index, out),
    "index_put": _index_put,
    "index_copy": lambda out, x, dim, index, source: _writing(
        out, x, _slices(False, out, dim, index, source)
    ),
    "scatter": _scatter,
    "histc": _histc,
}
# These take both results.
RULES_OF_PAIRS: dict[str, Callable[..., Loops]] = {"sort": _sort, "topk": _topk}
