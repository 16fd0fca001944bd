"""Gated activations: that of the first half of the last axis, times the second half."""

from collections.abc import Callable
from functools import partial

import torch.nn.functional as F
from torch import Tensor

from offroad.base.errors import InputError
from offroad.shims._common import check_out, overwrite
from offroad.shims.flashinfer._tensors import check

__all__ = ["gelu_and_mul", "gelu_tanh_and_mul", "silu_and_mul"]
KERNELS = __all__


def _gated(activation: Callable[[Tensor], Tensor], x: Tensor, out: Tensor | None) -> Tensor:
    check("input", x, None)
    if x.dim() == 0 or x.shape[-1] % 2:
        raise InputError(f"input must have a last axis of even size, but its shape is {tuple(x.shape)}")
    half = x.shape[-1] // 2
    if out is not None:
        check_out("out", out, (*x.shape[:-1], half), x.dtype, x.device)
    result = activation(x[..., :half].float()) * x[..., half:]
    return result.to(x.dtype) if out is None else overwrite(out, result)


def silu_and_mul(input: Tensor, out: Tensor | None = None, enable_pdl: bool | None = None) -> Tensor:
    return _gated(F.silu, input, out)


def gelu_and_mul(input: Tensor, out: Tensor | None = None, enable_pdl: bool | None = None) -> Tensor:
    return _gated(F.gelu, input, out)


def gelu_tanh_and_mul(input: Tensor, out: Tensor | None = None, enable_pdl: bool | None = None) -> Tensor:
    return _gated(partial(F.gelu, approximate="tanh"), input, out)
