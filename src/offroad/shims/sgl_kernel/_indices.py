"""SGLang's bookkeeping kernels take any tensor as flat memory, and trust each index. These check them first."""

import torch
from torch import Tensor

from offroad.base.errors import InputError


def within(name: str, index: Tensor, size: int) -> Tensor:
    """`index` as int64, once it is known to lie in [0, size)."""
    if index.is_floating_point():
        raise InputError(f"{name} must hold integers, not {index.dtype}")
    index = index.long()
    if (bad := index[(index < 0) | (index >= size)]).numel():
        raise InputError(f"{name} gives the index {int(bad[0])}, which is outside [0, {size})")
    return index


def flat(name: str, x: Tensor, needed: int = 0) -> Tensor:
    """A view to write through, with room for that many items."""
    if not x.is_contiguous():
        raise InputError(f"{name} is written in place, so it must be contiguous")
    if x.numel() < needed:
        raise InputError(f"{name} has {x.numel()} items, but needs {needed}")
    return x.view(-1)


def fill_front(name: str, target: Tensor, values: Tensor) -> None:
    flat(name, target, values.numel())[: values.numel()] = values.flatten()


def spans(name: str, starts: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor]:
    """For each item of spans laid end to end: its span, and its position."""
    if starts.dim() != 1 or starts.shape != lengths.shape or bool((lengths < 0).any()):
        raise InputError(f"{name} must give each request one length, of 0 or more")
    span = torch.repeat_interleave(lengths.long())
    return span, torch.arange(len(span), device=span.device) + (starts - lengths.cumsum(0) + lengths)[span]
