"""Where the sequences of a mask lie. Attention reads the tensors, since programs update them in place."""

import copy
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import Any, Self, TypeVar

import torch
from torch import Tensor

from offroad.base.errors import InputError

T = TypeVar("T")


def moved(holder: T, device: Any) -> T:
    """A copy of a mask or of its lengths, with every tensor on the device."""
    other, done = copy.copy(holder), {}
    for name, value in vars(holder).items():
        if isinstance(value, Tensor | _SeqLenInfo):
            if id(value) not in done:  # queries and keys may share their lengths
                done[id(value)] = value.to(device)
            setattr(other, name, done[id(value)])
    return other


def _tensor(values: Sequence[int], device: Any) -> Tensor:
    if device is None and torch.cuda.is_available():
        device = "cuda"
    made = torch.tensor(values, dtype=torch.int32, device=device)
    # Upstream's default is the GPU. To the redirect a new tensor is the host's, and a sum may be either's.
    return made + 0 if device is None else made


def _checked(seqlens: Iterable[int], padding: int | None = None) -> list[int]:
    lengths = [int(length) for length in seqlens]
    if not all(0 <= length <= (length if padding is None else padding) for length in lengths):
        raise InputError(f"lengths must be from 0 to their padding, not {lengths}")
    return lengths


def _extremes(lengths: list[int]) -> tuple[int, int]:
    return max(lengths, default=0), min(lengths, default=0)


@dataclass(eq=False)
class _SeqLenInfo:
    """Sequences laid end to end."""

    seqstart: Tensor
    max_seqlen: int
    min_seqlen: int
    seqstart_py: list[int]

    @classmethod
    def from_seqlens(cls, seqlens: Iterable[int], *, device: Any = None) -> "_SeqLenInfo":
        lengths = _checked(seqlens)
        starts = [0, *accumulate(lengths)]
        return _SeqLenInfo(_tensor(starts, device), *_extremes(lengths), starts)

    def from_seqlens_inplace(self, seqlens: Iterable[int]) -> None:
        self.seqstart_py[:] = [0, *accumulate(self._fitting(_checked(seqlens)))]
        self.seqstart.copy_(_tensor(self.seqstart_py, "cpu"))

    def _fitting(self, lengths: list[int]) -> list[int]:
        count = len(self.seqstart_py) - 1
        if len(lengths) != count or max(lengths, default=0) > self.max_seqlen:
            raise InputError(
                f"an update in place needs {count} lengths up to {self.max_seqlen}, not {lengths}"
            )
        return lengths

    def to(self, device: Any) -> Self:
        return moved(self, device)

    def intervals(self) -> Iterator[tuple[int, int]]:
        return pairwise(self.seqstart_py)

    def split(self, x: Tensor, batch_sizes: Sequence[int] | None = None) -> list[Tensor]:
        if x.shape[:2] != (1, self.seqstart_py[-1]):
            raise InputError(
                f"the tensor must have shape (1, {self.seqstart_py[-1]}, ...), not {tuple(x.shape)}"
            )
        sizes = batch_sizes or [1] * (len(self.seqstart_py) - 1)
        edges = [self.seqstart_py[index] for index in (0, *accumulate(sizes))]
        return [
            x[0, start:end].unflatten(0, (size, (end - start) // size))
            for size, (start, end) in zip(sizes, pairwise(edges), strict=True)
        ]


@dataclass(eq=False)
class _WithLengths(_SeqLenInfo):
    seqlen: Tensor
    seqlen_py: list[int]

    def intervals(self) -> Iterator[tuple[int, int]]:
        return (
            (start, start + length) for start, length in zip(self.seqstart_py, self.seqlen_py, strict=False)
        )


@dataclass(eq=False)
class _PaddedSeqLenInfo(_WithLengths):
    """Each sequence has `padding` slots, and uses the first of them."""

    padding: int

    @classmethod
    def from_seqlens_padded(cls, seqlens: Sequence[int], padding: int, *, device: Any = None) -> Self:
        lengths = _checked(seqlens, padding)
        starts = [padding * row for row in range(len(lengths) + 1)]
        return cls(
            _tensor(starts, device), *_extremes(lengths), starts, _tensor(lengths, device), lengths, padding
        )

    def from_seqlens_padded_inplace(self, seqlens: Sequence[int]) -> None:
        self.seqlen_py[:] = self._fitting(_checked(seqlens, self.padding))
        self.seqlen.copy_(_tensor(self.seqlen_py, "cpu"))


@dataclass(eq=False)
class _GappySeqInfo(_WithLengths):
    """Each sequence starts anywhere, and the last start is the number of keys.

    With pages, starts count from the sequence's own first slot, and `seqlen` holds the ends.
    """

    @classmethod
    def from_seqlens_gappy(
        cls, seqstarts: Sequence[int], seqlens: Sequence[int], paged: bool, *, device: Any
    ) -> Self:
        starts, lengths = _checked(seqstarts), _checked(seqlens)
        if not lengths or len(starts) - len(lengths) not in ((0, 1) if paged else (1,)):
            raise InputError(
                f"the starts {starts} must list each of the sequences {lengths}, and then the end"
            )
        ends = [start + length for start, length in zip(starts, lengths, strict=False)]
        if not paged and max(ends) > starts[-1]:
            raise InputError(f"a sequence ends at {max(ends)}, past the last of {starts[-1]} keys")
        starts, stored = ([*starts[: len(ends)], -1], ends) if paged else (starts, lengths)
        return cls(_tensor(starts, device), *_extremes(lengths), starts, _tensor(stored, device), stored)
