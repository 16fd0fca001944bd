"""BitNet's linear layer: a norm, activations rounded to int8, and weights rounded to three values."""

from typing import Any

import torch
from torch import Tensor, nn

from offroad.ops.norm import norm
from offroad.shims._add_norm import dtype_of_sum, project_first
from offroad.shims.fla.modules.norm.layernorm import RMSNorm

__all__ = [
    "BitLinear",
    "FusedBitLinear",
    "activation_quant",
    "bit_linear",
    "layer_norm_linear_quant",
    "layer_norm_linear_quant_fn",
    "rms_norm_linear_quant",
    "weight_quant",
]


def activation_quant(x: Tensor) -> Tensor:
    factor = 127 / x.abs().amax(-1, keepdim=True).clamp(min=1e-5)
    return (x * factor).round().clamp(-128, 127) / factor


def weight_quant(w: Tensor) -> Tensor:
    factor = 1 / w.abs().mean().clamp(min=1e-5)
    return (w * factor).round().clamp(-1, 1) / factor


def _straight_through(x: Tensor, rounded: Tensor) -> Tensor:
    """The rounded values, with the gradient of x."""
    return rounded.detach() + (x - x.detach()) if x.requires_grad and torch.is_grad_enabled() else rounded


def _rounded_linear(x: Tensor, dtype: torch.dtype, weight: Tensor, bias: Tensor | None) -> Tensor:
    x = _straight_through(x, activation_quant(x)).to(dtype)
    return project_first(x, _straight_through(weight, weight_quant(weight)), bias)


def layer_norm_linear_quant(
    x: Tensor,
    norm_weight: Tensor | None,
    norm_bias: Tensor | None,
    linear_weight: Tensor,
    linear_bias: Tensor | None,
    residual: Tensor | None = None,
    eps: float = 1e-6,
    prenorm: bool = False,
    residual_in_fp32: bool = False,
    is_rms_norm: bool = False,
) -> Any:
    y, total = norm(
        x, norm_weight, norm_bias, kind="rms" if is_rms_norm else "layer", eps=eps, residual=residual,
        dtype=torch.float32, sum_dtype=dtype_of_sum(x, residual, residual_in_fp32) if prenorm else None,
    )  # fmt: skip
    y = _rounded_linear(y, x.dtype, linear_weight, linear_bias)
    return (y, total) if prenorm else y


layer_norm_linear_quant_fn = layer_norm_linear_quant


def rms_norm_linear_quant(
    x: Tensor,
    norm_weight: Tensor | None,
    norm_bias: Tensor | None,
    linear_weight: Tensor,
    linear_bias: Tensor | None,
    residual: Tensor | None = None,
    eps: float = 1e-5,
    prenorm: bool = False,
    residual_in_fp32: bool = False,
) -> Any:
    return layer_norm_linear_quant(
        x, norm_weight, norm_bias, linear_weight, linear_bias, residual, eps, prenorm, residual_in_fp32, True
    )


def bit_linear(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    norm_weight: Tensor | None = None,
    norm_bias: Tensor | None = None,
    eps: float = 1e-8,
) -> Tensor:
    return rms_norm_linear_quant(x, norm_weight, norm_bias, weight, bias, eps=eps)


class BitLinear(nn.Linear):
    def __init__(
        self, in_features: int, out_features: int, bias: bool = False, norm_eps: float = 1e-8
    ) -> None:
        super().__init__(in_features, out_features, bias)
        self.norm = RMSNorm(in_features, eps=norm_eps, dtype=torch.float32)

    def forward(self, x: Tensor) -> Tensor:
        return _rounded_linear(self.norm(x), x.dtype, self.weight, self.bias)


class FusedBitLinear(BitLinear):
    """It rounds the norm's result from fp32."""

    def forward(self, x: Tensor) -> Tensor:
        return bit_linear(x, self.weight, self.bias, self.norm.weight, self.norm.bias, self.norm.eps)
