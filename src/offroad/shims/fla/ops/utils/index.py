"""Lengths and edges of packed sequences."""

import torch
from torch import Tensor

__all__ = [
    "prepare_cu_seqlens_from_lens",
    "prepare_cu_seqlens_from_mask",
    "prepare_lens",
    "prepare_lens_from_mask",
]


def prepare_lens(cu_seqlens: Tensor) -> Tensor:
    return cu_seqlens.diff()


def prepare_lens_from_mask(mask: Tensor) -> Tensor:
    return mask.sum(-1, dtype=torch.int32)


def prepare_cu_seqlens_from_lens(lens: Tensor, dtype: torch.dtype | None = torch.int32) -> Tensor:
    return torch.cat([lens.new_zeros(1), lens]).cumsum(0, dtype=dtype)


def prepare_cu_seqlens_from_mask(mask: Tensor, dtype: torch.dtype | None = torch.int32) -> Tensor:
    return prepare_cu_seqlens_from_lens(prepare_lens_from_mask(mask), dtype)
