"""The scan of Mamba-2's paper, in plain torch. Programs use it as a reference."""

import math

import torch
from torch import Tensor

from offroad.shims._mamba_reference import segsum

__all__ = ["segsum", "segsum_unstable", "ssd_minimal_discrete"]


def segsum_unstable(x: Tensor) -> Tensor:
    sums, place = x.cumsum(-1), torch.arange(x.shape[-1], device=x.device)
    return torch.where(place[:, None] >= place, sums[..., None] - sums[..., None, :], -math.inf)


def ssd_minimal_discrete(
    X: Tensor, A: Tensor, B: Tensor, C: Tensor, block_len: int, initial_states: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """X and A are multiplied by dt already. `initial_states` is (batch, 1, heads, dim, state size)."""
    state = X.new_zeros(len(X), *X.shape[2:], B.shape[3]) if initial_states is None else initial_states[:, 0]
    blocks = []
    for x, a, b, c in zip(*(each.transpose(1, 2).split(block_len, 2) for each in (X, A, B, C)), strict=True):
        between, since_start = segsum(a).exp(), a.cumsum(-1).exp()[..., None]
        blocks.append((c @ b.mT * between) @ x + c @ state.mT * since_start)
        state = state * since_start[:, :, -1:] + (x.mT * between[:, :, -1:]) @ b
    return torch.cat(blocks, 2).transpose(1, 2), state
