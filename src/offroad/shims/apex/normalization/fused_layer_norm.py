"""apex's layer and RMS norms. `memory_efficient` only changes what a backward pass keeps."""

import numbers
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from offroad.base.errors import InputError
from offroad.shims.apex._autocast import lowered
from offroad.shims.apex._norm import in_torch, normed

KERNELS = [
    "fused_layer_norm",
    "fused_layer_norm_affine",
    "fused_rms_norm",
    "fused_rms_norm_affine",
    "mixed_dtype_fused_layer_norm_affine",
    "mixed_dtype_fused_rms_norm_affine",
]
__all__ = [  # noqa: PLE0604
    "FusedLayerNorm",
    "FusedLayerNormAffineFunction",
    "FusedLayerNormAffineMixedDtypesFunction",
    "FusedLayerNormFunction",
    "FusedRMSNorm",
    "FusedRMSNormAffineFunction",
    "FusedRMSNormAffineMixedDtypesFunction",
    "FusedRMSNormFunction",
    "MixedFusedLayerNorm",
    "MixedFusedRMSNorm",
    "manual_rms_norm",
    *KERNELS,
]

Shape = Sequence[int]


def fused_layer_norm(
    input: Tensor, normalized_shape: Shape, eps: float = 1e-6, memory_efficient: bool = False
) -> Tensor:
    return normed("layer", lowered(input)[0], normalized_shape, None, None, eps)


def fused_layer_norm_affine(
    input: Tensor, weight: Tensor, bias: Tensor, normalized_shape: Shape, eps: float = 1e-6,
    memory_efficient: bool = False,
) -> Tensor:  # fmt: skip
    input, weight, bias = lowered(input, weight, bias)
    return normed("layer", input, normalized_shape, weight, bias, eps)


def mixed_dtype_fused_layer_norm_affine(
    input: Tensor, weight: Tensor, bias: Tensor, normalized_shape: Shape, eps: float = 1e-6,
    memory_efficient: bool = False,
) -> Tensor:  # fmt: skip
    input, weight, bias = lowered(input, weight, bias)
    return normed("layer", input, normalized_shape, weight, bias, eps, mixed=True)


def fused_rms_norm(
    input: Tensor, normalized_shape: Shape, eps: float = 1e-6, memory_efficient: bool = False
) -> Tensor:
    return normed("rms", lowered(input)[0], normalized_shape, None, None, eps)


def fused_rms_norm_affine(
    input: Tensor, weight: Tensor, normalized_shape: Shape, eps: float = 1e-6, memory_efficient: bool = False
) -> Tensor:
    input, weight = lowered(input, weight)
    return normed("rms", input, normalized_shape, weight, None, eps)


def mixed_dtype_fused_rms_norm_affine(
    input: Tensor, weight: Tensor, normalized_shape: Shape, eps: float = 1e-6, memory_efficient: bool = False
) -> Tensor:
    input, weight = lowered(input, weight)
    return normed("rms", input, normalized_shape, weight, None, eps, mixed=True)


def manual_rms_norm(input: Tensor, normalized_shape: list[int], weight: Tensor | None, eps: float) -> Tensor:
    """The plain reference. It rounds to a half-precision weight's dtype before it multiplies by that."""
    y = in_torch("rms", input, list(normalized_shape), None, None, eps)
    if weight is None:
        return y
    return weight * (y.to(weight.dtype) if weight.element_size() == 2 else y)


def _function(name: str, kind: str, parameters: int, mixed: bool = False) -> type:
    """Upstream's is an autograd Function, which autocast does not reach. The op has its own gradient."""

    def apply(input: Tensor, *arguments: Any) -> Tensor:
        if len(arguments) - parameters not in (2, 3):
            raise TypeError(f"{name}.apply takes {parameters + 3} or {parameters + 4} arguments")
        weight, bias = (*arguments[:parameters], None, None)[:2]
        shape, eps = arguments[parameters : parameters + 2]
        return normed(kind, input, shape, weight, bias, eps, mixed)

    return type(name, (), {"apply": staticmethod(apply)})


FusedLayerNormFunction = _function("FusedLayerNormFunction", "layer", 0)
FusedLayerNormAffineFunction = _function("FusedLayerNormAffineFunction", "layer", 2)
FusedLayerNormAffineMixedDtypesFunction = _function(
    "FusedLayerNormAffineMixedDtypesFunction", "layer", 2, True
)
FusedRMSNormFunction = _function("FusedRMSNormFunction", "rms", 0)
FusedRMSNormAffineFunction = _function("FusedRMSNormAffineFunction", "rms", 1)
FusedRMSNormAffineMixedDtypesFunction = _function("FusedRMSNormAffineMixedDtypesFunction", "rms", 1, True)


class _Norm(nn.Module):
    __constants__ = ("normalized_shape",)
    _names: tuple[str, ...]

    def __init__(
        self,
        normalized_shape: Any,
        eps: float = 1e-5,
        elementwise_affine: bool = True,
        memory_efficient: bool = False,
    ) -> None:
        super().__init__()
        is_size = isinstance(normalized_shape, numbers.Integral)
        self.normalized_shape = torch.Size([normalized_shape] if is_size else normalized_shape)
        self.eps, self.elementwise_affine, self.memory_efficient = eps, elementwise_affine, memory_efficient
        for name in self._names:
            values = nn.Parameter(torch.empty(self.normalized_shape)) if elementwise_affine else None
            self.register_parameter(name, values)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        for name in self._names if self.elementwise_affine else ():
            nn.init.constant_(getattr(self, name), float(name == "weight"))

    def extra_repr(self) -> str:
        return f"{self.normalized_shape}, eps={self.eps}, elementwise_affine={self.elementwise_affine}"


class FusedLayerNorm(_Norm):
    _names = ("weight", "bias")

    def forward(self: Any, input: Tensor) -> Tensor:
        if torch.jit.is_scripting():  # type: ignore[attr-defined]
            y = in_torch("layer", input, list(self.normalized_shape), self.weight, self.bias, self.eps)
            return y.to(input.dtype)
        return fused_layer_norm_affine(input, self.weight, self.bias, self.normalized_shape, self.eps)


class FusedRMSNorm(_Norm):
    _names = ("weight",)

    def forward(self: Any, input: Tensor) -> Tensor:
        """CUDA takes only a weight of the input's dtype. For another, T5 and apex's own CPU path give the weight's."""
        if torch.jit.is_scripting():  # type: ignore[attr-defined]
            y = manual_rms_norm(input, list(self.normalized_shape), self.weight, self.eps)
            return y.to(input.dtype) if self.weight is None else y
        return mixed_dtype_fused_rms_norm_affine(input, self.weight, self.normalized_shape, self.eps)


def _check_affine(layer: nn.Module, options: dict[str, Any]) -> None:
    if not options.get("elementwise_affine", True):
        raise InputError(f"{type(layer).__name__} does not support elementwise_affine=False")


class MixedFusedLayerNorm(FusedLayerNorm):
    """The result has the weight's dtype. Upstream drops other keywords, such as Megatron's for several GPUs."""

    def __init__(
        self, normalized_shape: Any, eps: float = 1e-5, *, memory_efficient: bool = False, **kwargs: Any
    ) -> None:
        _check_affine(self, kwargs)
        super().__init__(normalized_shape, eps, True, memory_efficient)

    def forward(self: Any, input: Tensor) -> Tensor:
        if torch.jit.is_scripting():  # type: ignore[attr-defined]
            y = in_torch("layer", input, list(self.normalized_shape), self.weight, self.bias, self.eps)
            return y.to(self.weight.dtype)
        return mixed_dtype_fused_layer_norm_affine(
            input, self.weight, self.bias, self.normalized_shape, self.eps
        )


class MixedFusedRMSNorm(FusedRMSNorm):
    def __init__(
        self, normalized_shape: Any, eps: float = 1e-5, *, memory_efficient: bool = False, **kwargs: Any
    ) -> None:
        _check_affine(self, kwargs)
        super().__init__(normalized_shape, eps, True, memory_efficient)
