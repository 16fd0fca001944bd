"""The plain reference."""

from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

__all__ = ["naive_token_shift"]


def naive_token_shift(
    x: Tensor, cu_seqlens: Tensor | None = None, cache: Tensor | None = None, output_cache: bool = False
) -> Any:
    rows = (
        list(x) if cu_seqlens is None else [x[0, start:end] for start, end in pairwise(cu_seqlens.tolist())]
    )
    cache = x.new_zeros(len(rows), x.shape[2]) if cache is None else cache
    rows = [torch.cat([before[None], row]) for before, row in zip(cache, rows, strict=True)]
    delta = -torch.cat([row.diff(dim=0) for row in rows]).view(x.shape)
    return (delta, torch.stack([row[-1] for row in rows])) if output_cache else delta
