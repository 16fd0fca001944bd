"""The last stage of Mamba-2's scan: each chunk's results, from the state with which it starts."""

import math

import torch
from torch import Tensor

from offroad.shims.mamba_ssm.ops.triton._chunks import Stage

__all__ = ["chunk_scan", "chunk_scan_ref"]


def chunk_scan(
    B: Tensor,
    C: Tensor,
    x: Tensor,
    dt: Tensor,
    dA_cumsum: Tensor,
    prev_states: Tensor,
    D: Tensor | None = None,
    z: Tensor | None = None,
) -> Tensor:
    stage = Stage(x, B, dt, dA_cumsum, C, prev_states, D, z)
    stage.check()
    is_ahead = torch.ones(dt.shape[3], dt.shape[3], dtype=torch.bool, device=x.device).triu(1)
    decays = (dA_cumsum[..., None] - dA_cumsum[..., None, :]).masked_fill(is_ahead, -math.inf).exp()
    queries = stage.chunked(C)
    own = (queries @ stage.chunked(B).mT * decays * dt[..., None, :]) @ stage.chunked(x)
    return stage.finished(own + queries @ prev_states.float().transpose(1, 2).mT * dA_cumsum.exp()[..., None])


def chunk_scan_ref(
    B: Tensor,
    C: Tensor,
    x: Tensor,
    dt: Tensor,
    dA_cumsum: Tensor,
    prev_states: Tensor,
    D: Tensor | None = None,
    z: Tensor | None = None,
) -> Tensor:
    stage = Stage(x, B, dt, dA_cumsum, C, prev_states, D, z)
    return stage.finished(torch.stack(stage.by_token(prev_states)[0], 3))
