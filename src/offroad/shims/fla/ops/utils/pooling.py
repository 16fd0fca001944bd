"""The mean of each chunk of tokens."""

from typing import Any

import torch
from torch import Tensor

from offroad.shims._conv import check_rank
from offroad.shims.fla.ops.utils.cumsum import chunk_local_cumsum
from offroad.shims.fla.ops.utils.index import prepare_chunk_indices

__all__ = ["mean_pooling"]


def mean_pooling(x: Tensor, chunk_size: int, cu_seqlens: Tensor | None = None, **kwargs: Any) -> Tensor:
    check_rank("x", x, 4, "batch, tokens, heads, dim")
    sums = chunk_local_cumsum(x, chunk_size, True, None, cu_seqlens, **kwargs)
    if cu_seqlens is None:
        starts = torch.arange(0, x.shape[1], chunk_size, device=x.device)
        left = x.shape[1] - starts
    else:
        sequence, chunk = prepare_chunk_indices(cu_seqlens, chunk_size).unbind(1)
        starts = cu_seqlens[sequence] + chunk * chunk_size
        left = cu_seqlens[sequence + 1] - starts
    return (sums[:, starts] / left.clamp(max=chunk_size)[:, None, None]).to(x.dtype)
