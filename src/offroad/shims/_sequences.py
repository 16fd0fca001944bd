"""Moving along the sequences of a (batch, tokens, ...) tensor, which may be packed into a batch of one."""

from typing import NamedTuple

import torch
from torch import Tensor

from offroad.base.errors import InputError
from offroad.ops._checks import INTEGERS, Checks
from offroad.ops._indexing import sequence_of_tokens, spread, take_rows


class _Packed(NamedTuple):
    x: Tensor
    cu_seqlens: Tensor
    names: str = "x=input"


def _edges(x: Tensor, cu_seqlens: Tensor | None) -> Tensor:
    if x.dim() < 2:
        raise InputError(f"the input must have shape (batch, tokens, ...), not {tuple(x.shape)}")
    if cu_seqlens is None:
        return torch.arange(len(x) + 1, device=x.device) * x.shape[1]
    check = Checks(_Packed(x, cu_seqlens))
    check.tensors()
    check.shape("cu_seqlens", ["sequences + 1"])
    check.dtype("cu_seqlens", INTEGERS)
    check.that(len(x) == 1, f"with cu_seqlens, the input must be a batch of 1, not {len(x)}")
    check.spans("cu_seqlens", x.shape[1])
    return cu_seqlens.long()


def _where(mask: Tensor, x: Tensor, other: Tensor | None) -> Tensor:
    return torch.where(spread(mask, x), x, 0 if other is None else other.to(x.dtype))


class Sequences:
    """Those of x. Tokens behind the last one are padding, each a sequence of its own."""

    def __init__(self, x: Tensor, cu_seqlens: Tensor | None) -> None:
        self.cu_seqlens, self.edges = cu_seqlens, _edges(x, cu_seqlens)
        self.lengths = self.edges.diff()
        number, position, inside = sequence_of_tokens(self.edges, x.shape[:2].numel())
        # For each token: its sequence, and how many of that one's tokens come before and after it.
        self.number = number.view(x.shape[:2])
        self.before = (position * inside).view(x.shape[:2])
        self.after = ((take_rows(self.lengths, number) - 1 - position) * inside).view(x.shape[:2])

    def __len__(self) -> int:
        return len(self.lengths)

    def for_each_token(self, values: Tensor) -> Tensor:
        return take_rows(values, self.number)

    def previous(self, x: Tensor, first: Tensor | None = None) -> Tensor:
        """Each token's predecessor, which for a sequence's first is its row of `first`, or zeros."""
        return _where(self.before > 0, x.roll(1, 1), None if first is None else self.for_each_token(first))

    def following(self, x: Tensor) -> Tensor:
        return _where(self.after > 0, x.roll(-1, 1), None)

    def first(self, x: Tensor, if_empty: Tensor | None = None) -> Tensor:
        return _where(self.lengths > 0, take_rows(x.flatten(0, 1), self.edges[:-1]), if_empty)

    def last(self, x: Tensor, if_empty: Tensor | None = None) -> Tensor:
        return _where(self.lengths > 0, take_rows(x.flatten(0, 1), self.edges[1:] - 1), if_empty)

    def reversed(self, x: Tensor) -> Tensor:
        if self.cu_seqlens is None:
            return x.flip(1)
        return x[:, torch.arange(x.shape[1], device=x.device) + (self.after - self.before)[0]]

    def cumsum(self, x: Tensor, chunk: int | None = None, reverse: bool = False) -> Tensor:
        """It starts again with each sequence, and every `chunk` tokens within it."""
        if self.cu_seqlens is None and chunk is None:
            return x.flip(1).cumsum(1).flip(1) if reverse else x.cumsum(1)
        reach = self.before if chunk is None else self.before % chunk
        if reverse:
            reach = self.after if chunk is None else torch.minimum(self.after, chunk - 1 - reach)
        # By doubling. Differences of one long sum would let a sequence's rounding depend on its neighbours.
        step = 1
        while step < min(x.shape[1], chunk or x.shape[1]):
            x = x + _where(reach >= step, x.roll(-step if reverse else step, 1), None)
            step *= 2
        return x
