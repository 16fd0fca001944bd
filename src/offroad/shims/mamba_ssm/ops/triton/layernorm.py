"""The fused add and norm under its 1.x name, with that version's order of arguments."""

from typing import Any

import torch
from torch import Tensor

from offroad.shims._add_norm import add_norm
from offroad.shims._add_norm import add_norm_linear as layer_norm_linear_fn
from offroad.shims.mamba_ssm.ops.triton import layer_norm

__all__ = ["RMSNorm", "layer_norm_fn", "layer_norm_linear_fn", "rms_norm_fn"]
KERNELS = ["layer_norm_fn", "layer_norm_linear_fn", "rms_norm_fn"]


def layer_norm_fn(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    residual: Tensor | None = None,
    eps: float = 1e-6,
    prenorm: bool = False,
    residual_in_fp32: bool = False,
    is_rms_norm: bool = False,
) -> Any:
    return add_norm(
        x, weight, bias, residual, eps=eps, prenorm=prenorm, residual_in_fp32=residual_in_fp32,
        is_rms_norm=is_rms_norm,
    )  # fmt: skip


def rms_norm_fn(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    residual: Tensor | None = None,
    prenorm: bool = False,
    residual_in_fp32: bool = False,
    eps: float = 1e-6,
) -> Any:
    return layer_norm_fn(x, weight, bias, residual, eps, prenorm, residual_in_fp32, True)


class _AlsoTheNewOne(type):
    def __instancecheck__(cls, instance: object) -> bool:
        """Programs tell an RMS norm from a layer norm by this class, and `create_block` makes the newer one."""
        return (
            isinstance(instance, layer_norm.RMSNorm)
            if cls is RMSNorm
            else super().__instancecheck__(instance)
        )


class RMSNorm(layer_norm.RMSNorm, metaclass=_AlsoTheNewOne):
    def __init__(
        self, hidden_size: int, eps: float = 1e-5, device: Any = None, dtype: torch.dtype | None = None
    ) -> None:
        super().__init__(hidden_size, eps, device=device, dtype=dtype)
