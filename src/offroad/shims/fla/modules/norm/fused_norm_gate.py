"""fla's norms that add a residual, normalise, then gate."""

from typing import Any

import torch
from torch import Tensor

from offroad.base.errors import InputError
from offroad.ops.norm import norm
from offroad.shims._add_norm import dtype_of_sum, project_first
from offroad.shims.fla.modules.norm._affine import Affine

__all__ = [
    "FusedLayerNormGated",
    "FusedLayerNormGatedLinear",
    "FusedLayerNormSwishGate",
    "FusedLayerNormSwishGateLinear",
    "FusedRMSNormGated",
    "FusedRMSNormGatedLinear",
    "FusedRMSNormSwishGate",
    "FusedRMSNormSwishGateLinear",
    "layer_norm_gated",
    "layer_norm_gated_linear",
    "layer_norm_swish_gate_linear",
    "rms_norm_gated",
    "rms_norm_gated_linear",
    "rms_norm_swish_gate_linear",
]
KERNELS = [
    "layer_norm_gated_linear",
    "rms_norm_gated_linear",
    "layer_norm_gated",
    "layer_norm_swish_gate_linear",
    "rms_norm_gated",
    "rms_norm_swish_gate_linear",
]


def _gated(
    kind: str,
    x: Tensor,
    g: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    activation: str,
    residual: Tensor | None,
    prenorm: bool,
    residual_in_fp32: bool,
    eps: float,
) -> Any:
    if not isinstance(g, Tensor):
        raise InputError(f"g must be a tensor, not {type(g).__name__}")
    if g.shape != x.shape and (g.numel(), g.shape[-1:]) == (x.numel(), x.shape[-1:]):
        g = g.reshape(x.shape)  # upstream pairs them row by row
    sum_dtype = dtype_of_sum(x, residual, residual_in_fp32)
    results = norm(
        x, weight, bias, kind=kind, eps=eps, gate=g, activation=activation, residual=residual,
        sum_dtype=sum_dtype if prenorm else None, _names="gate=g",
    )  # fmt: skip
    return results if prenorm else results[0]


def rms_norm_gated(
    x: Tensor,
    g: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    activation: str = "swish",
    residual: Tensor | None = None,
    prenorm: bool = False,
    residual_in_fp32: bool = False,
    eps: float = 1e-6,
) -> Any:
    return _gated("rms", x, g, weight, bias, activation, residual, prenorm, residual_in_fp32, eps)


def layer_norm_gated(
    x: Tensor,
    g: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    activation: str = "swish",
    residual: Tensor | None = None,
    prenorm: bool = False,
    residual_in_fp32: bool = False,
    eps: float = 1e-6,
) -> Any:
    return _gated("layer", x, g, weight, bias, activation, residual, prenorm, residual_in_fp32, eps)


def layer_norm_gated_linear(
    x: Tensor,
    g: Tensor,
    norm_weight: Tensor | None,
    norm_bias: Tensor | None,
    linear_weight: Tensor,
    linear_bias: Tensor | None = None,
    activation: str = "swish",
    residual: Tensor | None = None,
    prenorm: bool = False,
    residual_in_fp32: bool = False,
    eps: float = 1e-6,
) -> Any:
    y = layer_norm_gated(x, g, norm_weight, norm_bias, activation, residual, prenorm, residual_in_fp32, eps)
    return project_first(y, linear_weight, linear_bias)


def layer_norm_swish_gate_linear(
    x: Tensor,
    g: Tensor,
    norm_weight: Tensor | None,
    norm_bias: Tensor | None,
    linear_weight: Tensor,
    linear_bias: Tensor | None,
    residual: Tensor | None = None,
    prenorm: bool = False,
    residual_in_fp32: bool = False,
    eps: float = 1e-6,
) -> Any:
    y = layer_norm_gated(x, g, norm_weight, norm_bias, "swish", residual, prenorm, residual_in_fp32, eps)
    return project_first(y, linear_weight, linear_bias)


def rms_norm_gated_linear(
    x: Tensor,
    g: Tensor,
    norm_weight: Tensor | None,
    norm_bias: Tensor | None,
    linear_weight: Tensor,
    linear_bias: Tensor | None = None,
    activation: str = "swish",
    residual: Tensor | None = None,
    prenorm: bool = False,
    residual_in_fp32: bool = False,
    eps: float = 1e-6,
) -> Any:
    y = rms_norm_gated(x, g, norm_weight, norm_bias, activation, residual, prenorm, residual_in_fp32, eps)
    return project_first(y, linear_weight, linear_bias)


def rms_norm_swish_gate_linear(
    x: Tensor,
    g: Tensor,
    norm_weight: Tensor | None,
    norm_bias: Tensor | None,
    linear_weight: Tensor,
    linear_bias: Tensor | None,
    residual: Tensor | None = None,
    prenorm: bool = False,
    residual_in_fp32: bool = False,
    eps: float = 1e-6,
) -> Any:
    y = rms_norm_gated(x, g, norm_weight, norm_bias, "swish", residual, prenorm, residual_in_fp32, eps)
    return project_first(y, linear_weight, linear_bias)


class _Gated(Affine):
    _kind: str

    def __init__(
        self,
        hidden_size: int,
        elementwise_affine: bool = True,
        bias: bool = False,
        activation: str = "swish",
        eps: float = 1e-5,
        device: torch.device | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(hidden_size, elementwise_affine, bias, eps, device, dtype)
        if activation not in ("swish", "silu", "sigmoid"):
            raise InputError(f"activation must be 'silu', 'swish' or 'sigmoid', not {activation!r}")
        self.activation = activation

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, activation={self.activation}"

    def forward(
        self,
        x: Tensor,
        g: Tensor,
        residual: Tensor | None = None,
        prenorm: bool = False,
        residual_in_fp32: bool = False,
    ) -> Any:
        return _gated(
            self._kind,
            x,
            g,
            self.weight,
            self.bias,
            self.activation,
            residual,
            prenorm,
            residual_in_fp32,
            self.eps,
        )


class FusedLayerNormGated(_Gated):
    _kind = "layer"


class FusedLayerNormSwishGate(FusedLayerNormGated):
    def __init__(
        self,
        hidden_size: int,
        elementwise_affine: bool = True,
        bias: bool = False,
        eps: float = 1e-5,
        device: torch.device | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(hidden_size, elementwise_affine, bias, "swish", eps, device, dtype)


class FusedRMSNormGated(_Gated):
    _kind = "rms"

    def __init__(
        self,
        hidden_size: int,
        elementwise_affine: bool = True,
        eps: float = 1e-5,
        activation: str = "swish",
        device: torch.device | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(hidden_size, elementwise_affine, False, activation, eps, device, dtype)


class FusedRMSNormSwishGate(FusedRMSNormGated):
    def __init__(
        self,
        hidden_size: int,
        elementwise_affine: bool = True,
        eps: float = 1e-5,
        device: torch.device | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(hidden_size, elementwise_affine, eps, "swish", device, dtype)


class _GatedLinear(_Gated):
    def __init__(
        self,
        hidden_size: int,
        elementwise_affine: bool = True,
        eps: float = 1e-5,
        device: torch.device | None = None,
        dtype: torch.dtype | None = None,
        bias: bool = False,
        activation: str = "swish",
    ) -> None:
        super().__init__(hidden_size, elementwise_affine, bias, activation, eps, device, dtype)

    def forward(  # type: ignore[override]
        self,
        x: Tensor,
        g: Tensor,
        weight: Tensor | None = None,
        bias: Tensor | None = None,
        residual: Tensor | None = None,
        prenorm: bool = False,
        residual_in_fp32: bool = False,
    ) -> Any:
        if weight is None:
            raise InputError("weight, that of the linear layer, is needed")
        return project_first(super().forward(x, g, residual, prenorm, residual_in_fp32), weight, bias)


class FusedLayerNormGatedLinear(_GatedLinear):
    _kind = "layer"


class FusedRMSNormGatedLinear(_GatedLinear):
    _kind = "rms"

    def __init__(
        self,
        hidden_size: int,
        elementwise_affine: bool = True,
        eps: float = 1e-5,
        device: torch.device | None = None,
        dtype: torch.dtype | None = None,
        activation: str = "swish",
    ) -> None:
        super().__init__(hidden_size, elementwise_affine, eps, device, dtype, False, activation)


class FusedLayerNormSwishGateLinear(FusedLayerNormGatedLinear):
    pass


class FusedRMSNormSwishGateLinear(FusedRMSNormGatedLinear):
    pass
