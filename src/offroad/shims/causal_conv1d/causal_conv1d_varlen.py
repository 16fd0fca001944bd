"""The conv states that packed sequences leave."""

from typing import NamedTuple

import torch
from torch import Tensor

from offroad.ops._checks import INTEGERS, Checks
from offroad.ops._indexing import take_rows
from offroad.shims._conv_reference import causal_conv1d_varlen_states_ref

__all__ = ["causal_conv1d_varlen_states", "causal_conv1d_varlen_states_ref"]
KERNELS = ["causal_conv1d_varlen_states"]


class _Call(NamedTuple):
    x: Tensor
    cu_seqlens: Tensor
    names: str = ""


def causal_conv1d_varlen_states(x: Tensor, cu_seqlens: Tensor, state_len: int) -> Tensor:
    """The last tokens of each sequence in x (tokens, dim), behind zeros: (batch, dim, state_len)."""
    check = Checks(_Call(x, cu_seqlens))
    check.tensors()
    check.shape("x", ["tokens", "dim"])
    check.shape("cu_seqlens", ["batch + 1"])
    check.dtype("cu_seqlens", INTEGERS)
    check.that(state_len >= 0, "state_len is negative")
    start, length = check.spans("cu_seqlens", x.shape[0])
    position = length[:, None] + torch.arange(-state_len, 0, device=x.device)
    return torch.where(position[..., None] >= 0, take_rows(x, start[:, None] + position), 0).mT
