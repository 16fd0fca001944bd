"""Rounds weights to 8, 6 or 4 bits."""

from dataclasses import dataclass
from typing import TypeGuard

import torch
from torch import Tensor

from offroad.base.errors import InputError
from offroad.ops import _pages
from offroad.ops._checks import FLOATS
from offroad.ops.linear.call import BLOCK, GROUP, GROUPS, count_groups, is_int4, is_int6, multiplier_shifts

_ITEMS_AT_ONCE = 1 << 18  # so that the fp32 copies stay in cache
_SAMPLED_ROWS = 1024
_MOST_MEAN_OVER_SPREAD = 12  # there, the error of 6 bits is a tenth of the spread
_LARGEST_MULTIPLIER = 127  # more would overflow the native kernel's sums


@dataclass(frozen=True)
class Quantized:
    """A weight for `linear`. Its layout is private."""

    _codes: Tensor
    _scales: Tensor
    _multipliers: Tensor | None
    shape: tuple[int, int]

    def to(self, device: torch.device | str) -> "Quantized":
        multipliers = None if self._multipliers is None else self._multipliers.to(device)
        return Quantized(self._codes.to(device), self._scales.to(device), multipliers, self.shape)

    @property
    def nbytes(self) -> int:
        return sum(part.nbytes for part in (self._codes, self._scales, self._multipliers) if part is not None)

    def _rows(self, start: int, stop: int) -> "Quantized":
        """A view of those rows."""
        return self._picked(slice(start, stop))

    def _picked(self, rows: slice | Tensor) -> "Quantized":
        codes, multipliers = self._codes[rows], None if self._multipliers is None else self._multipliers[rows]
        return Quantized(codes, self._scales[rows], multipliers, (codes.shape[0], self.shape[1]))

    def _stacked(self, experts: int) -> tuple[Tensor, Tensor, Tensor | None]:
        """The fields of a call that takes the rows as that many experts."""
        sizes = (experts, self.shape[0] // experts)
        multipliers = None if self._multipliers is None else self._multipliers.unflatten(0, sizes)
        return self._codes.unflatten(0, sizes), self._scales.unflatten(0, sizes), multipliers

    def _values(self, rows: Tensor | slice | None = None, dtype: torch.dtype = torch.float32) -> Tensor:
        """The weight as floats, or `weight[rows]` for indices of any shape. The host reads nothing."""
        part = self if rows is None else self._picked(rows[None] if _is_scalar(rows) else rows)
        codes, steps = part._codes, part._scales[..., None]
        if is_int6(codes, part._multipliers, self.shape[1]):
            codes = _from_6_bits(codes)
        if part._multipliers is not None and not is_int4(part._multipliers):
            factors = (part._multipliers[..., None, None] >> multiplier_shifts(codes.device)) & 15
            codes = (_in_blocks(codes) * factors.short()).flatten(-3)
        elif part._multipliers is not None:
            pairs = codes.unflatten(-1, (-1, GROUP // 8, GROUPS, 4)).transpose(-3, -2)
            codes = (torch.stack([pairs, pairs >> 4], -1) & 15).flatten(-5) - 8
            codes = (codes.unflatten(-1, (-1, GROUP)) * part._multipliers[..., None]).flatten(-2)
        values = (codes[..., : self.shape[1]] * steps).to(dtype)
        return values[0] if _is_scalar(rows) else values


def _is_scalar(rows: object) -> TypeGuard[Tensor]:
    return isinstance(rows, Tensor) and rows.dim() == 0  # which torch would read, to use as a number


def quantize(weight: Tensor, bits: int) -> Quantized:
    """Round `weight` (outputs, depth) to 8 bits with a scale for each row, or 4 with one for each 32 weights."""
    if bits not in (4, 8):
        raise InputError(f"bits must be 4 or 8, not {bits!r}")
    if (
        not isinstance(weight, Tensor)
        or weight.dim() != 2
        or weight.dtype not in FLOATS
        or weight.shape[1] == 0
    ):
        raise InputError("weight must be a float32, bfloat16 or float16 tensor of shape (outputs, depth)")
    return rounded(weight, bits, grouped=bits == 4)


def rounded(weight: Tensor, bits: int, grouped: bool = True) -> Quantized:
    """Groups give 8 bits a quarter of the squared error, for half a bit more. A weight that 6 do not suit takes 8."""
    outputs, depth = weight.shape
    bits = 8 if bits == 6 and (depth % BLOCK or not grouped or _has_a_steady_column(weight)) else bits
    groups = count_groups(depth) if bits == 4 else -(-depth // BLOCK)
    size = groups * GROUP // 2 if bits == 4 else depth * bits // 8
    codes = _pages.empty((outputs, size), torch.int8, weight.device)
    scales = weight.new_empty(outputs, dtype=torch.float32)
    kind = torch.int16 if bits == 4 else torch.int32
    multipliers = weight.new_empty((outputs, groups), dtype=kind) if grouped else None
    step = max(_ITEMS_AT_ONCE // depth, 1)
    for first in range(0, outputs, step):
        rows = slice(first, first + step)
        values = weight[rows].detach().float()
        if multipliers is None:
            scales[rows] = values.abs().amax(1) / 127
            codes[rows] = _divided(values, scales[rows, None]).round_()
        else:
            parts = _to_4_bits(values, groups) if bits == 4 else _in_groups_of_8(values, bits)
            codes[rows], scales[rows], multipliers[rows] = parts
    return Quantized(codes, scales, multipliers, (outputs, depth))


def _has_a_steady_column(weight: Tensor) -> bool:
    """A head's softmax ignores what all rows share, so a model may feed such a column hundreds, as GPT-2 does."""
    some = weight.detach()[:: max(len(weight) // _SAMPLED_ROWS, 1)].float()
    return bool((some.mean(0).abs() > _MOST_MEAN_OVER_SPREAD * some.std(0, correction=0)).any())


def _divided(values: Tensor, steps: Tensor) -> Tensor:
    return values / torch.where(steps == 0, 1, steps)


def _in_blocks(rows: Tensor) -> Tensor:
    """(..., block, member, group)"""
    padded = torch.nn.functional.pad(rows, (0, -rows.shape[-1] % BLOCK)) if rows.shape[-1] % BLOCK else rows
    return padded.unflatten(-1, (-1, BLOCK // GROUPS, GROUPS))


def _in_groups_of_8(values: Tensor, bits: int) -> tuple[Tensor, Tensor, Tensor]:
    largest = 2 ** (bits - 1) - 1
    scales = values.abs().amax(1, keepdim=True) / (15 * largest)
    # Members come first, so that torch's loops run along whole rows.
    members = _in_blocks(_divided(values, scales)).permute(2, 0, 1, 3).contiguous()
    peaks, reach = members.abs().amax(0), largest + 0.49
    least = (peaks / reach).ceil_().clamp_(1, 15)
    larger = (least + 1).clamp_(max=15)
    # Only if it would be tried again for the rounded values, so that saving and loading them changes nothing.
    larger = torch.where((peaks / larger).round_() * larger > (reach + 0.4) * (least - 1), larger, least)

    def error(multipliers: Tensor) -> Tensor:
        exact = members / multipliers
        return exact.sub_(exact.round()).square_().sum(0) * multipliers.square()

    multipliers = torch.where(error(larger) < error(least), larger, least)  # so few may fall better on it
    codes = members.div_(multipliers).round_().to(torch.int8).permute(1, 2, 0, 3).flatten(1)
    words = (multipliers.int() << multiplier_shifts(values.device)).sum(-1, dtype=torch.int32)
    return _to_6_bits(codes) if bits == 6 else codes[:, : values.shape[1]], scales[:, 0], words


def _to_6_bits(codes: Tensor) -> Tensor:
    first, second = codes.unflatten(-1, (-1, BLOCK)).chunk(2, -1)
    below, above = (second >> 2).chunk(2, -1)
    return torch.cat([first * 4 + (second & 3), above * 16 + (below & 15)], -1).flatten(-2)


def _from_6_bits(packed: Tensor) -> Tensor:
    whole, halves = packed.unflatten(-1, (-1, BLOCK // 4 * 3)).split(BLOCK // 2, -1)
    upper = torch.cat([halves * 16, halves], -1) >> 4
    return torch.cat([whole >> 2, upper * 4 + (whole & 3)], -1).flatten(-2)


def _to_4_bits(values: Tensor, count: int) -> tuple[Tensor, Tensor, Tensor]:
    groups = torch.nn.functional.pad(values, (0, count * GROUP - values.shape[1])).unflatten(1, (-1, GROUP))
    # Codes run from -8 to 7, so a group's step takes the sign that puts its largest weight at -8.
    low, high = groups.amin(2), groups.amax(2)
    steps = torch.where(-low > high, low, high) / -8
    scales = steps.abs().amax(1, keepdim=True) / _LARGEST_MULTIPLIER
    multipliers = _divided(steps.abs(), scales).round().clamp(1, _LARGEST_MULTIPLIER) * steps.sign()
    codes = _divided(groups, (multipliers * scales)[..., None]).round_().clamp_(-8, 7)
    below, above = (codes.to(torch.int8) + 8).unflatten(2, (-1, 2)).unbind(3)
    words = (above * 16 + below).contiguous().view(torch.int32).unflatten(1, (-1, GROUPS))
    return words.mT.contiguous().flatten(1).view(torch.int8), scales[:, 0], multipliers
