"""Remembers which CPU memory stands for device memory, so that a transfer still makes a copy."""

from typing import Any

import torch

_MARK = "_offroad_on_device"


def _storage(tensor: Any) -> Any:
    """None unless it is plain CPU memory. torch keeps one Python object for each storage."""
    if type(tensor) not in (torch.Tensor, torch.nn.Parameter) or not tensor.is_cpu:
        return None
    return tensor.untyped_storage() if torch._C._has_storage(tensor) else None


def mark(tensor: Any) -> Any:
    if (storage := _storage(tensor)) is not None:
        setattr(storage, _MARK, True)
    return tensor


def to_device(source: Any, moved: Any) -> Any:
    """`moved` is what torch made of `source`. Weights are not copied: that would double their memory."""
    storage = _storage(moved)
    if storage is None or hasattr(storage, _MARK):
        return moved
    shared = storage is _storage(source) and not isinstance(source, torch.nn.Parameter)
    return mark(moved.clone() if shared else moved)


def to_host(moved: Any) -> Any:
    return moved.clone() if hasattr(_storage(moved), _MARK) and type(moved) is torch.Tensor else moved
