"""What the compiled modules of flash-attn's `csrc/` and of apex share."""

from collections.abc import Callable
from typing import Any, NoReturn

import torch
from torch import Tensor

from offroad.base.errors import InputError


def training_only(name: str) -> Callable[..., NoReturn]:
    """A backward function. Wrappers name it in code that inference never runs."""

    def backward(*args: Any, **kwargs: Any) -> NoReturn:
        raise NotImplementedError(f"offroad is for inference, and has no {name}")

    return backward


def check_shape(name: str, x: Tensor | None, *shape: int | str) -> None:
    """A word stands for any size. None passes."""
    if x is None:
        return
    if not isinstance(x, Tensor):
        raise InputError(f"{name} must be a tensor, not {type(x).__name__}")
    sizes = zip(x.shape, shape, strict=False)
    if x.dim() != len(shape) or any(not isinstance(want, str) and got != want for got, want in sizes):
        raise InputError(f"{name} must have shape ({', '.join(map(str, shape))}), not {tuple(x.shape)}")


def statistics(rows: Tensor, eps: float, centered: bool) -> tuple[Tensor, Tensor]:
    """Each row's mean, and the factor by which a norm scales it. The compiled norms return these too."""
    rows = rows.detach().to(torch.promote_types(rows.dtype, torch.float32))
    mean = rows.mean(-1)
    squares = (rows - mean[:, None] if centered else rows).square().mean(-1)
    return mean, torch.rsqrt(squares + eps)
