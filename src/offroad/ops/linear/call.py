"""One linear call, and its rules. csrc/linear/bind.cpp reads the fields by position, and holds the same rules."""

from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor

from offroad.ops._checks import FLOATS, Checks

# int4 rows are padded to bundles of GROUPS groups. A bundle is 32-bit words that take its groups in turn, each with
# the next eight codes of its group, lowest bits first. A weight is its code less 8, times its group's whole
# multiplier, times its row's scale.
GROUP, GROUPS = 32, 8
BUNDLE = GROUP * GROUPS
# Grouped int8 has a 32-bit word of 4-bit multipliers for each BLOCK codes. Code i is in group i % GROUPS of its block.
# int6 has the same multipliers, and whole blocks of 48 bytes. Byte i < 32 has code i in its upper six bits, and the
# lowest two of code 32 + i. The upper four of those follow: 16 in the last bytes' lower halves, and 16 in their upper.
BLOCK = 64


class Call(NamedTuple):
    x: Tensor  # (rows, depth)
    weight: Tensor
    scales: Tensor | None = None  # for int8 and int4
    multipliers: Tensor | None = None  # int16 for int4, and int32 for grouped int8 and int6
    bias: Tensor | None = None
    gate: Tensor | None = None
    dtype: torch.dtype | None = None
    steady: bool = False  # a row must give the same bits in any batch
    # For stacked experts: where the rows of each end. The weight, its parts and the bias then have a leading axis.
    offsets: Tensor | None = None
    names: str = ""

    def of_expert(self, expert: int, rows: slice) -> "Call":
        weight, scales, multipliers, bias = (None if part is None else part[expert] for part in self[1:5])
        assert weight is not None
        gate = None if self.gate is None else self.gate[rows]
        return Call(self.x[rows], weight, scales, multipliers, bias, gate, self.dtype, self.steady)


def count_groups(depth: int) -> int:
    return -(-depth // BUNDLE) * GROUPS


def multiplier_shifts(device: torch.device) -> Tensor:
    """The bit at which each group's multiplier starts, in grouped int8."""
    return torch.tensor([g % 2 * 16 + g // 2 * 4 for g in range(GROUPS)], dtype=torch.int32, device=device)


def is_int4(multipliers: Tensor | None) -> bool:
    return multipliers is not None and multipliers.dtype == torch.int16


def is_int6(codes: Tensor, multipliers: Tensor | None, depth: int) -> bool:
    is_grouped = multipliers is not None and not is_int4(multipliers)
    return is_grouped and depth % BLOCK == 0 and codes.shape[-1:] == (depth // 4 * 3,)


def empty_results(call: Call) -> tuple[Tensor]:
    return (call.x.new_empty((call.x.shape[0], call.weight.shape[-2]), dtype=call.dtype),)


def check_shapes(call: Call) -> None:
    check = Checks(call)
    check.tensors()
    check.needs("multipliers", "scales")
    for field in ("x", "bias", "gate"):
        check.dtype(field, FLOATS)
    check.dtype("weight", FLOATS if call.scales is None else [torch.int8])
    check.dtype("scales", [torch.float32])
    check.dtype("multipliers", [torch.int16, torch.int32])
    check.that(call.dtype in (None, *FLOATS), f"{{dtype}} must be {' or '.join(map(str, FLOATS))}")

    check.shape("x", ["rows", "depth"])
    check.shape("gate", call.x.shape)
    depth = call.x.shape[1]
    check.that(depth > 0, "{x} has an empty last axis")
    groups = count_groups(depth) if is_int4(call.multipliers) else -(-depth // BLOCK)
    check.dtype("offsets", [torch.int32])
    check.shape("offsets", ["experts"])
    experts = () if call.offsets is None else call.offsets.shape
    size = depth // 4 * 3 if is_int6(call.weight, call.multipliers, depth) else depth
    check.shape("weight", [*experts, "outputs", groups * GROUP // 2 if is_int4(call.multipliers) else size])
    for field in ("scales", "bias"):
        check.shape(field, call.weight.shape[:-1])
    check.shape("multipliers", [*call.weight.shape[:-1], groups])
    by_columns = call.scales is None and (call.weight.shape[-2] == 1 or call.weight.stride(-2) == 1)
    for field in () if by_columns else ("weight", "multipliers"):
        rows = getattr(call, field)
        if rows is not None and rows.shape[-2] > 0 and rows.shape[-1] > 1 and rows.stride(-1) != 1:
            check.fail(f"each row of {{{field}}} must be contiguous")


def split_rows(call: Call) -> list[slice]:
    """The rows of each expert, checked."""
    ends = [] if call.offsets is None else call.offsets.tolist()
    spans = [slice(*edges) for edges in pairwise([0, *ends])]
    if not all(span.start <= span.stop <= len(call.x) for span in spans):
        Checks(call).fail(f"{{offsets}} must rise from 0 to at most {len(call.x)}, not {ends}")
    return spans
