"""Drawing tokens from weights, and the filters before it. A filter keeps or drops equal weights together."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from offroad.base.errors import InputError
from offroad.ops._checks import FLOATS, INTEGERS
from offroad.shims._common import require
from offroad.shims.flashinfer._tensors import check

Seed = int | Tensor | None

# SplitMix64's constants, as signed numbers.
_STEP = 0x9E3779B97F4A7C15 - 2**64
_ROUNDS = ((30, 0xBF58476D1CE4E5B9 - 2**64), (27, 0x94D049BB133111EB - 2**64), (31, 1))


def _mixed(x: Tensor) -> Tensor:
    x = x + _STEP
    for shift, factor in _ROUNDS:
        x = (x ^ ((x >> shift) & ((1 << 64 - shift) - 1))) * factor
    return x


class Source(NamedTuple):
    """Of random numbers: a seed with an offset, or else a generator."""

    generator: torch.Generator | None
    seed: Seed
    offset: Seed

    def uniform(self, rows: int, columns: int, device: torch.device) -> Tensor:
        if self.seed is None and self.offset is None:
            return torch.rand(rows, columns, generator=self.generator, dtype=torch.float32, device=device)
        # A hash, since a graph's seed is a tensor that the host does not read.
        seed, offset = _column("seed", self.seed, rows, device), _column("offset", self.offset, rows, device)
        stream = _mixed(_mixed(seed) + torch.arange(rows, device=device)[:, None])
        bits = _mixed(_mixed(stream + offset) + torch.arange(columns, device=device))
        return (bits & (2**24 - 1)).float() / 2**24


def _column(name: str, value: Seed, rows: int, device: torch.device) -> Tensor:
    if value is None:
        raise InputError(f"seed and offset must be given together, and {name} is missing")
    if not isinstance(value, Tensor):
        return torch.full((1, 1), (value + 2**63) % 2**64 - 2**63, dtype=torch.int64, device=device)
    check(name, value, [1 if value.numel() == 1 else rows], [torch.int64, torch.uint64], device)
    return value.view(torch.int64)[:, None]


def drawn(weights: Tensor, uniform: Tensor) -> Tensor:
    """One token for each row, never one of weight 0. A row that has no other gives token 0."""
    sums, is_possible = weights.cumsum(-1), weights > 0
    # Rounding may put the mark past every sum, or let a sum rise at a token of no weight.
    mark = torch.minimum(uniform * sums[:, -1:], torch.where(is_possible, sums, 0).amax(-1, keepdim=True))
    return (is_possible & (sums >= mark)).to(torch.uint8).argmax(-1)


def per_row(name: str, value: float | Tensor, x: Tensor) -> Tensor:
    """A number, or one for each row of `x`, as a column."""
    if not isinstance(value, Tensor):
        return x.new_full((len(x), 1), value, dtype=torch.float32)
    check(name, value, [len(x)], (*FLOATS, torch.float64, *INTEGERS), x.device)
    return value.float()[:, None]


def in_top_k(x: Tensor, top_k: int | Tensor) -> Tensor:
    """Upstream reads `top_k` without a sign, so a negative one keeps every token."""
    vocabulary = x.shape[1]
    if not isinstance(top_k, Tensor):
        if top_k == 0:
            raise InputError("top_k must not be 0")
        if not 0 < top_k < vocabulary:
            return torch.ones_like(x, dtype=torch.bool)
        return x >= x.topk(top_k).values[:, -1:]
    count = per_row("top_k", top_k, x)
    require(count != 0, "top_k must not be 0")
    count = torch.where(count < 0, vocabulary, count.clamp(1, vocabulary)).long()
    return x >= x.sort(descending=True).values.gather(1, count - 1)


def in_top_p(probs: Tensor, top_p: float | Tensor) -> Tensor:
    """The tokens whose betters add up to less than `top_p`, and always the best."""
    limit = per_row("top_p", top_p, probs)
    ranked = probs.sort(descending=True).values
    more = (ranked.cumsum(-1)[:, :-1] < torch.where(limit >= 1, math.inf, limit)).sum(-1, keepdim=True)
    return probs >= ranked.gather(1, more)


def renormalised(probs: Tensor, kept: Tensor) -> Tensor:
    probs = torch.where(kept, probs, 0)
    total = probs.sum(-1, keepdim=True)
    return probs / torch.where(total > 0, total, 1)
