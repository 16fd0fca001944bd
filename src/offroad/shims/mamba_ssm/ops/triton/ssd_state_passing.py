"""The second stage of Mamba-2's scan: the state with which each chunk starts, and the last one."""

import torch
import torch.nn.functional as F
from torch import Tensor

from offroad.base.errors import InputError
from offroad.shims._conv import check_rank
from offroad.shims._mamba_reference import segsum
from offroad.shims.mamba_ssm.ops.triton._chunks import ids_at_ends

__all__ = ["_state_passing_fwd", "state_passing", "state_passing_ref"]


def _state_passing_fwd(
    states: Tensor,
    dA_chunk_cumsum: Tensor,
    initial_states: Tensor | None = None,
    seq_idx: Tensor | None = None,
    chunk_size: int | None = None,
    out_dtype: torch.dtype | None = None,
) -> tuple[Tensor, Tensor]:
    check_rank("states", states, 4, "batch, chunks, heads, dim")
    batch, chunks, heads, dim = states.shape
    for name, x, shape in (
        ("dA_chunk_cumsum", dA_chunk_cumsum, (batch, heads, chunks)),
        ("initial_states", initial_states, (batch, heads, dim)),
    ):
        if x is not None and x.shape != shape:
            raise InputError(f"{name} must have shape {shape}, not {tuple(x.shape)}")
    decays = dA_chunk_cumsum.float().exp()
    if seq_idx is not None:
        if chunk_size is None:
            raise InputError("seq_idx was given without chunk_size")
        decays = decays * (F.pad(ids_at_ends(seq_idx, chunks, chunk_size), (1, 0)).diff() == 0)[:, None]
    passed = [decays.new_zeros(batch, heads, dim) if initial_states is None else initial_states.float()]
    for decay, added in zip(decays.unbind(2), states.unbind(1), strict=True):
        passed.append(passed[-1] * decay[..., None] + added)
    return torch.stack(passed, 1)[:, :-1].to(out_dtype or states.dtype).contiguous(), passed[-1]


def state_passing(
    states: Tensor, dA_chunk_cumsum: Tensor, initial_states: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    return _state_passing_fwd(states, dA_chunk_cumsum, initial_states)


def state_passing_ref(
    states: Tensor, dA_chunk_cumsum: Tensor, initial_states: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    first = torch.zeros_like(states[:, 0]) if initial_states is None else initial_states
    sources = torch.cat([first[:, None], states], 1).transpose(1, 2)
    passed = (segsum(F.pad(dA_chunk_cumsum, (1, 0))).exp().to(sources.dtype) @ sources).transpose(1, 2)
    return passed[:, :-1], passed[:, -1]
