"""Between a tensor and its slices, without copying."""

from collections.abc import Sequence

import torch
from torch import Tensor

__all__ = ["get_stack_strides", "stack_or_none", "unbind"]


def unbind(x: Tensor, dim: int) -> tuple[Tensor, ...]:
    return x.unbind(dim)


def get_stack_strides(tensors: Sequence[Tensor], dim: int) -> tuple[int, ...] | None:
    """The strides of the stack, if the tensors already lie in one storage as a stack's slices do."""
    if len(tensors) < 2 or dim > tensors[0].dim():
        return None
    first = tensors[0]
    step = int(tensors[1].storage_offset() - first.storage_offset())
    is_stacked = step >= 0 and all(
        (x.shape, x.stride(), x.storage_offset(), x.untyped_storage().data_ptr())
        == (
            first.shape,
            first.stride(),
            first.storage_offset() + at * step,
            first.untyped_storage().data_ptr(),
        )
        for at, x in enumerate(tensors)
    )
    dim %= first.dim() + 1
    return (*first.stride()[:dim], step, *first.stride()[dim:]) if is_stacked else None


def stack_or_none(tensors: Sequence[Tensor], dim: int) -> Tensor | None:
    strides = get_stack_strides(tensors, dim)
    if strides is None:
        return None
    if torch.is_grad_enabled() and any(x.requires_grad for x in tensors):
        return torch.stack(list(tensors), dim)  # a view of the first would give the others no gradient
    first, dim = tensors[0], dim % len(strides)
    return first.as_strided((*first.shape[:dim], len(tensors), *first.shape[dim:]), strides)
