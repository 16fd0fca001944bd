"""Lengths and edges of packed sequences."""

from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

__all__ = [
    "get_max_num_splits",
    "prepare_chunk_indices",
    "prepare_chunk_offsets",
    "prepare_cu_seqlens_from_lens",
    "prepare_cu_seqlens_from_mask",
    "prepare_lens",
    "prepare_lens_from_mask",
    "prepare_position_ids",
    "prepare_sequence_ids",
    "prepare_split_cu_seqlens",
    "prepare_token_indices",
]


def prepare_lens(cu_seqlens: Tensor) -> Tensor:
    return cu_seqlens.diff()


def prepare_lens_from_mask(mask: Tensor) -> Tensor:
    return mask.sum(-1, dtype=torch.int32)


def prepare_cu_seqlens_from_lens(lens: Tensor, dtype: torch.dtype | None = torch.int32) -> Tensor:
    return torch.cat([lens.new_zeros(1), lens]).cumsum(0, dtype=dtype)


def prepare_cu_seqlens_from_mask(mask: Tensor, dtype: torch.dtype | None = torch.int32) -> Tensor:
    return prepare_cu_seqlens_from_lens(prepare_lens_from_mask(mask), dtype)


def prepare_split_cu_seqlens(
    batch_size: int | None = None,
    seq_len: int | None = None,
    split_size: int | None = None,
    cu_seqlens: Tensor | None = None,
    dtype: torch.dtype | None = torch.int32,
    device: Any = "cpu",
) -> Tensor:
    """The edges of pieces of at most `split_size` tokens."""
    if cu_seqlens is not None and split_size is not None:
        edges = cu_seqlens.tolist()
    elif batch_size is not None and seq_len is not None and split_size is not None:
        edges = [row * seq_len for row in range(batch_size + 1)]
    else:
        raise TypeError("this needs `split_size`, and either `cu_seqlens` or `batch_size` and `seq_len`")
    starts = [start for first, end in pairwise(edges) for start in range(first, end, split_size)]
    return torch.tensor([*starts, edges[-1]], dtype=dtype, device=device)


def _chunk_counts(cu_seqlens: Tensor, chunk_size: int) -> Tensor:
    return -(-cu_seqlens.diff() // chunk_size)


def prepare_chunk_offsets(cu_seqlens: Tensor, chunk_size: int) -> Tensor:
    return prepare_cu_seqlens_from_lens(_chunk_counts(cu_seqlens, chunk_size), None)


def prepare_chunk_indices(
    cu_seqlens: Tensor, chunk_size: int, cu_seqlens_cpu: Tensor | None = None
) -> Tensor:
    """For each chunk: its sequence, and its number within that. A copy on the host saves a sync."""
    offsets = prepare_chunk_offsets(cu_seqlens if cu_seqlens_cpu is None else cu_seqlens_cpu, chunk_size)
    sequence = torch.repeat_interleave(offsets.diff())
    number = torch.arange(len(sequence), device=offsets.device) - offsets[sequence]
    return torch.stack([sequence, number], 1).to(cu_seqlens)


def prepare_token_indices(cu_seqlens: Tensor, cu_seqlens_cpu: Tensor | None = None) -> Tensor:
    return prepare_chunk_indices(cu_seqlens, 1, cu_seqlens_cpu)


def prepare_sequence_ids(cu_seqlens: Tensor, cu_seqlens_cpu: Tensor | None = None) -> Tensor:
    return prepare_token_indices(cu_seqlens, cu_seqlens_cpu)[:, 0].contiguous()


def prepare_position_ids(cu_seqlens: Tensor, cu_seqlens_cpu: Tensor | None = None) -> Tensor:
    return prepare_token_indices(cu_seqlens, cu_seqlens_cpu)[:, 1].contiguous()


def get_max_num_splits(cu_seqlens: Tensor, chunk_size: int, cu_seqlens_cpu: Tensor | None = None) -> int:
    return int(_chunk_counts(cu_seqlens if cu_seqlens_cpu is None else cu_seqlens_cpu, chunk_size).max())
