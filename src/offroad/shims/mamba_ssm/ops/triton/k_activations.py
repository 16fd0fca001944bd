"""SwiGLU on the two halves of one tensor."""

import torch.nn.functional as F
from torch import Tensor

from offroad.base.errors import InputError

__all__ = ["SwiGLU", "swiglu"]
KERNELS = ["swiglu"]


def swiglu(xy: Tensor) -> Tensor:
    if xy.dim() == 0 or xy.shape[-1] % 2:
        raise InputError(f"the last axis of xy must be even, but its shape is {tuple(xy.shape)}")
    x, y = xy.float().chunk(2, -1)
    return (F.silu(x) * y).to(xy.dtype)


class SwiGLU:
    apply = staticmethod(swiglu)
