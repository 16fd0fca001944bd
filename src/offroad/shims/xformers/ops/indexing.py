"""xformers' functions on chosen rows."""

from collections.abc import Sequence

import torch
from torch import Tensor

from offroad.shims._common import overwrite

__all__ = KERNELS = ["index_select_cat", "scaled_index_add"]


def scaled_index_add(
    input: Tensor, index: Tensor, source: Tensor, scaling: Tensor | None = None, alpha: float = 1.0
) -> Tensor:
    """Changes `input` in place."""
    scaled = source if scaling is None else source * scaling
    return overwrite(input, input.index_add(0, index, scaled.to(input.dtype), alpha=alpha))


def index_select_cat(sources: Sequence[Tensor], indices: Sequence[Tensor]) -> Tensor:
    return torch.cat([source[rows].flatten() for source, rows in zip(sources, indices, strict=True)])
