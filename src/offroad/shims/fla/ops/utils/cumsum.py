"""Running sums along the tokens of (batch, tokens, heads) or (batch, tokens, heads, dim)."""

from typing import Any

import torch
from torch import Tensor

from offroad.base.errors import InputError
from offroad.shims._sequences import Sequences
from offroad.shims.fla.ops.gated_delta_rule import _options

__all__ = [
    "chunk_global_cumsum",
    "chunk_global_cumsum_scalar",
    "chunk_global_cumsum_vector",
    "chunk_local_cumsum",
    "chunk_local_cumsum_scalar",
    "chunk_local_cumsum_vector",
]


def chunk_local_cumsum(
    g: Tensor,
    chunk_size: int | None,
    reverse: bool = False,
    scale: float | None = None,
    cu_seqlens: Tensor | None = None,
    output_dtype: torch.dtype | None = torch.float32,
    chunk_indices: Tensor | None = None,
    use_graph: bool = False,
    **kwargs: Any,
) -> Tensor:
    """It starts again with each chunk. `chunk_indices` and `use_graph` plan a launch."""
    _options.check_layout(kwargs)
    if chunk_size is not None and chunk_size <= 0:
        raise InputError(f"chunk_size must be above 0, not {chunk_size}")
    sums = Sequences(g, cu_seqlens).cumsum(g.float(), chunk_size, reverse)
    return (sums * (1.0 if scale is None else scale)).to(output_dtype or g.dtype)


def chunk_global_cumsum(
    s: Tensor,
    reverse: bool = False,
    cu_seqlens: Tensor | None = None,
    scale: float | None = None,
    output_dtype: torch.dtype | None = torch.float32,
    **kwargs: Any,
) -> Tensor:
    return chunk_local_cumsum(s, None, reverse, scale, cu_seqlens, output_dtype, **kwargs)


chunk_local_cumsum_scalar = chunk_local_cumsum_vector = chunk_local_cumsum
chunk_global_cumsum_scalar = chunk_global_cumsum_vector = chunk_global_cumsum
