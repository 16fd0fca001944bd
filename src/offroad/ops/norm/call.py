"""One norm call, and its rules. csrc/norm/bind.cpp reads the fields by position, and holds the same rules."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from offroad.ops._checks import FLOATS, Checks


class Call(NamedTuple):
    x: Tensor
    weight: Tensor | None = None
    bias: Tensor | None = None
    gate: Tensor | None = None
    residual: Tensor | None = None
    group_size: int | None = None
    eps: float = 1e-6
    dtype: torch.dtype | None = None
    sum_dtype: torch.dtype | None = None
    centered: bool = False
    l2: bool = False  # divide by the root of the sum of squares, not of their mean
    gate_first: bool = False
    sigmoid_gate: bool = False
    names: str = ""


def empty_results(call: Call) -> tuple[Tensor, Tensor | None]:
    total = None if call.sum_dtype is None else call.x.new_empty(call.x.shape, dtype=call.sum_dtype)
    return call.x.new_empty(call.x.shape, dtype=call.dtype), total


def check_shapes(call: Call) -> None:
    check = Checks(call)
    check.tensors()
    for field in ("x", "weight", "bias", "gate", "residual"):
        check.dtype(field, FLOATS)
    for field in ("dtype", "sum_dtype"):
        if (dtype := getattr(call, field)) not in (None, *FLOATS):
            check.fail(f"{{{field}}} must be {' or '.join(map(str, FLOATS))}, not {dtype}")
    check.that(call.x.dim() > 0 and call.x.shape[-1] > 0, "{x} must have a last axis that is not empty")
    dim = call.x.shape[-1]
    for field in ("weight", "bias"):
        check.shape(field, [dim])
    for field in ("gate", "residual"):
        check.shape(field, call.x.shape)
    if call.group_size is not None and (call.group_size <= 0 or dim % call.group_size):
        check.fail(f"{{group_size}} = {call.group_size} does not divide the last axis of {{x}}, {dim}")
    check.that(0 <= call.eps < math.inf, "{eps} must be finite, and 0 or more")
