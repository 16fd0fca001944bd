"""fla's norms that add a residual first."""

from typing import Any

import torch
from torch import Tensor

from offroad.base.errors import InputError
from offroad.ops.norm import norm
from offroad.shims._add_norm import dtype_of_sum, project_first
from offroad.shims._plain_norms import add_norm_ref
from offroad.shims.fla.modules.norm._affine import Affine

KERNELS = [
    "group_norm",
    "group_norm_linear",
    "layer_norm",
    "layer_norm_linear",
    "rms_norm",
    "rms_norm_linear",
]
__all__ = [
    "GroupNorm",
    "GroupNormLinear",
    "GroupNormRef",
    "LayerNorm",
    "LayerNormFunction",
    "LayerNormLinear",
    "LayerNormLinearFunction",
    "RMSNorm",
    "RMSNormLinear",
    "group_norm",
    "group_norm_linear",
    "group_norm_ref",
    "layer_norm",
    "layer_norm_linear",
    "layer_norm_ref",
    "rms_norm",
    "rms_norm_linear",
    "rms_norm_ref",
]


def _group_size(size: int, num_groups: int) -> int:
    if num_groups <= 0 or size % num_groups:
        raise InputError(f"num_groups = {num_groups} does not divide the last axis of x, {size}")
    return size // num_groups


def group_norm(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    residual: Tensor | None = None,
    eps: float = 1e-5,
    prenorm: bool = False,
    residual_in_fp32: bool = False,
    is_rms_norm: bool = False,
    num_groups: int = 1,
) -> Any:
    sum_dtype = dtype_of_sum(x, residual, residual_in_fp32)
    results = norm(
        x, weight, bias, kind="rms" if is_rms_norm else "layer", eps=eps, residual=residual,
        group_size=_group_size(x.shape[-1], num_groups), sum_dtype=sum_dtype if prenorm else None,
    )  # fmt: skip
    return results if prenorm else results[0]


def layer_norm(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    residual: Tensor | None = None,
    eps: float = 1e-5,
    prenorm: bool = False,
    residual_in_fp32: bool = False,
    is_rms_norm: bool = False,
) -> Any:
    return group_norm(x, weight, bias, residual, eps, prenorm, residual_in_fp32, is_rms_norm)


def rms_norm(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    residual: Tensor | None = None,
    eps: float = 1e-5,
    prenorm: bool = False,
    residual_in_fp32: bool = False,
) -> Any:
    return group_norm(x, weight, bias, residual, eps, prenorm, residual_in_fp32, True)


def layer_norm_linear(
    x: Tensor,
    norm_weight: Tensor | None,
    norm_bias: Tensor | None,
    linear_weight: Tensor,
    linear_bias: Tensor | None,
    residual: Tensor | None = None,
    eps: float = 1e-5,
    prenorm: bool = False,
    residual_in_fp32: bool = False,
    is_rms_norm: bool = False,
    num_groups: int = 1,
) -> Any:
    y = group_norm(
        x, norm_weight, norm_bias, residual, eps, prenorm, residual_in_fp32, is_rms_norm, num_groups
    )
    return project_first(y, linear_weight, linear_bias)


group_norm_linear = layer_norm_linear


def rms_norm_linear(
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
    return layer_norm_linear(
        x, norm_weight, norm_bias, linear_weight, linear_bias, residual, eps, prenorm, residual_in_fp32, True
    )


def layer_norm_ref(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    residual: Tensor | None = None,
    eps: float = 1e-5,
    prenorm: bool = False,
    upcast: bool = False,
) -> Any:
    return add_norm_ref(x, weight, bias, residual, eps=eps, prenorm=prenorm, upcast=upcast, is_rms_norm=False)


def rms_norm_ref(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    residual: Tensor | None = None,
    eps: float = 1e-5,
    prenorm: bool = False,
    upcast: bool = False,
) -> Any:
    return add_norm_ref(x, weight, bias, residual, eps=eps, prenorm=prenorm, upcast=upcast, is_rms_norm=True)


def group_norm_ref(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    num_groups: int,
    residual: Tensor | None = None,
    eps: float = 1e-5,
    is_rms_norm: bool = False,
    prenorm: bool = False,
    upcast: bool = False,
) -> Any:
    return add_norm_ref(
        x, weight, bias, residual, eps=eps, prenorm=prenorm, upcast=upcast, is_rms_norm=is_rms_norm,
        group_size=_group_size(x.shape[-1], num_groups),
    )  # fmt: skip


class LayerNormFunction:
    """Upstream's is an autograd Function. The op has its own gradient."""

    apply = staticmethod(group_norm)


class LayerNormLinearFunction:
    apply = staticmethod(layer_norm_linear)


class LayerNorm(Affine):
    def forward(
        self, x: Tensor, residual: Tensor | None = None, prenorm: bool = False, residual_in_fp32: bool = False
    ) -> Any:
        return layer_norm(x, self.weight, self.bias, residual, self.eps, prenorm, residual_in_fp32)


class RMSNorm(Affine):
    def __init__(
        self,
        hidden_size: int,
        elementwise_affine: bool = True,
        bias: bool = False,
        eps: float = 1e-5,
        device: Any = None,
        dtype: torch.dtype | None = None,
        *,
        zero_centered_weight: bool = False,
    ) -> None:
        super().__init__(hidden_size, elementwise_affine, bias, eps, device, dtype)
        self.zero_centered_weight = zero_centered_weight
        self.reset_parameters()

    def forward(
        self, x: Tensor, residual: Tensor | None = None, prenorm: bool = False, residual_in_fp32: bool = False
    ) -> Any:
        weight = (
            self.weight.float() + 1 if self.zero_centered_weight and self.weight is not None else self.weight
        )
        return rms_norm(x, weight, self.bias, residual, self.eps, prenorm, residual_in_fp32)


class _Grouped(Affine):
    def __init__(
        self,
        num_groups: int,
        hidden_size: int,
        elementwise_affine: bool = True,
        bias: bool = False,
        eps: float = 1e-5,
        is_rms_norm: bool = False,
        device: Any = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(hidden_size, elementwise_affine, bias, eps, device, dtype)
        _group_size(hidden_size, num_groups)
        self.num_groups, self.is_rms_norm = num_groups, is_rms_norm


class GroupNormRef(_Grouped):
    def forward(self, x: Tensor, residual: Tensor | None = None, prenorm: bool = False) -> Any:
        return group_norm_ref(
            x, self.weight, self.bias, self.num_groups, residual, self.eps, self.is_rms_norm, prenorm, True
        )


class GroupNorm(_Grouped):
    def forward(
        self, x: Tensor, residual: Tensor | None = None, prenorm: bool = False, residual_in_fp32: bool = False
    ) -> Any:
        return group_norm(
            x,
            self.weight,
            self.bias,
            residual,
            self.eps,
            prenorm,
            residual_in_fp32,
            self.is_rms_norm,
            self.num_groups,
        )


class LayerNormLinear(Affine):
    is_rms_norm, num_groups = False, 1

    def forward(
        self,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        residual: Tensor | None = None,
        prenorm: bool = False,
        residual_in_fp32: bool = False,
    ) -> Any:
        return layer_norm_linear(
            x, self.weight, self.bias, weight, bias, residual, self.eps, prenorm, residual_in_fp32,
            self.is_rms_norm, self.num_groups,
        )  # fmt: skip


class RMSNormLinear(Affine):
    is_rms_norm, num_groups = True, 1
    forward = LayerNormLinear.forward


class GroupNormLinear(_Grouped):
    forward = LayerNormLinear.forward
