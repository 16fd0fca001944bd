"""Between a padded batch and packed tokens, which here have no batch axis."""

from collections.abc import Sequence

import torch
from torch import Tensor

from offroad.base.errors import InputError

__all__ = ["pack_sequence", "unpack_sequence"]


def _kept(cu_seqlens: Tensor, shape: Sequence[int], side: str) -> Tensor:
    if side not in ("left", "right"):
        raise InputError(f"padding_side must be 'left' or 'right', not {side!r}")
    lengths, place = cu_seqlens.diff()[:, None], torch.arange(shape[1], device=cu_seqlens.device)
    if len(lengths) != shape[0] or (lengths > shape[1]).any():
        raise InputError(f"the sequences of cu_seqlens do not fit a batch of {tuple(shape[:2])}")
    return place >= shape[1] - lengths if side == "left" else place < lengths


def pack_sequence(x: Tensor, cu_seqlens: Tensor, padding_side: str = "left") -> Tensor:
    return x[_kept(cu_seqlens, x.shape, padding_side)]


def unpack_sequence(
    x: Tensor, cu_seqlens: Tensor, padding_side: str = "left", desired_shape: Sequence[int] | None = None
) -> Tensor:
    shape = desired_shape or (len(cu_seqlens) - 1, int(cu_seqlens.diff().max()), *x.shape[1:])
    return x.new_zeros(shape).index_put((_kept(cu_seqlens, shape, padding_side),), x[: int(cu_seqlens[-1])])
