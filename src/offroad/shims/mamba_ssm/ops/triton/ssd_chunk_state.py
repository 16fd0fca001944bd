"""The first stage of Mamba-2's scan: the state that each chunk leaves if it starts from zero."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from offroad.ops._indexing import spread
from offroad.shims._common import check_out, overwrite
from offroad.shims._conv import check_rank
from offroad.shims._sequences import Sequences
from offroad.shims.mamba_ssm.ops.triton._chunks import Stage, ids_at_ends

__all__ = ["_chunk_cumsum_fwd", "_chunk_state_fwd", "chunk_state", "chunk_state_ref", "chunk_state_varlen"]


def _chunk_cumsum_fwd(
    dt: Tensor,
    A: Tensor,
    chunk_size: int,
    dt_bias: Tensor | None = None,
    dt_softplus: bool = False,
    dt_limit: tuple[float, float] = (0.0, math.inf),
) -> tuple[Tensor, Tensor]:
    """The dA_cumsum and the dt that the stages take."""
    check_rank("dt", dt, 3, "batch, tokens, heads")
    dt = dt.float() if dt_bias is None else dt.float() + dt_bias
    dt = (F.softplus(dt) if dt_softplus else dt).clamp(*dt_limit)
    dt = F.pad(dt.mT, (0, -dt.shape[1] % chunk_size)).unflatten(2, (-1, chunk_size))
    return (dt * A.float()[:, None, None]).cumsum(-1), dt


def _chunk_state_fwd(
    B: Tensor,
    x: Tensor,
    dt: Tensor,
    dA_cumsum: Tensor,
    seq_idx: Tensor | None = None,
    states: Tensor | None = None,
    states_in_fp32: bool = True,
) -> Tensor:
    """With `seq_idx`, only the last sequence in a chunk counts."""
    stage = Stage(x, B, dt, dA_cumsum, seq_idx=seq_idx)
    stage.check()
    weights = dt * (dA_cumsum[..., -1:] - dA_cumsum).exp()
    if seq_idx is not None:
        ids = F.pad(seq_idx, (0, dt.shape[2:].numel() - x.shape[1])).unflatten(1, dt.shape[2:])
        weights = weights * (ids == ids_at_ends(seq_idx, *dt.shape[2:])[..., None])[:, None]
    result = (stage.chunked(x).mT @ (stage.chunked(B) * weights[..., None])).transpose(1, 2)
    if states is None:
        return result.to(torch.float32 if states_in_fp32 else B.dtype).contiguous()
    check_out("states", states, result.shape, states.dtype, x.device)
    return overwrite(states, result)


def chunk_state(B: Tensor, x: Tensor, dt: Tensor, dA_cumsum: Tensor, states_in_fp32: bool = True) -> Tensor:
    return _chunk_state_fwd(B, x, dt, dA_cumsum, states_in_fp32=states_in_fp32)


def chunk_state_ref(B: Tensor, x: Tensor, dt: Tensor, dA_cumsum: Tensor) -> Tensor:
    return Stage(x, B, dt, dA_cumsum).by_token(None)[1].to(x.dtype)


def chunk_state_varlen(
    B: Tensor, x: Tensor, dt: Tensor, dA_cumsum: Tensor, cu_seqlens: Tensor, chunk_states: Tensor
) -> Tensor:
    """Each packed sequence's last state, from those at the chunks' starts. Nothing has a batch axis."""
    Stage(x[None], B[None], dt[None], dA_cumsum[None], prev_states=chunk_states[None]).check()
    edges, size = Sequences(x[None], cu_seqlens).edges, dt.shape[2]
    starts, last = edges[:-1], (edges[1:] - 1).clamp(min=0)
    chunk, total = last // size, dA_cumsum.flatten(1)[:, last].T
    tokens = chunk[:, None] * size + torch.arange(size, device=x.device)
    is_own = (tokens >= starts[:, None]) & (tokens < edges[1:, None])
    decays = (total[..., None] - dA_cumsum[:, chunk].transpose(0, 1)).clamp(max=0).exp()
    weights = decays * dt[:, chunk].transpose(0, 1) * is_own[:, None]
    tokens = tokens.clamp(max=len(x) - 1)
    keys = B[tokens].float().repeat_interleave(x.shape[1] // B.shape[1], 2).transpose(1, 2)
    states = x[tokens].float().permute(0, 2, 3, 1) @ (keys * weights[..., None])
    earlier = chunk_states[chunk] * total.exp()[..., None, None]
    return (states + torch.where(spread(starts < chunk * size, earlier), earlier, 0)).to(chunk_states.dtype)
