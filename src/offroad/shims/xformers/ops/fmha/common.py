"""What describes a kernel to xformers' callers. offroad has one kernel, which takes every input."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor

from offroad.base.devices import DEVICES
from offroad.base.errors import InputError
from offroad.shims._common import refuse
from offroad.shims.xformers.ops.fmha import attn_bias as masks
from offroad.shims.xformers.ops.fmha._attention import attend, memory_efficient_attention_backward
from offroad.shims.xformers.ops.fmha._quantized import from_fp8

__all__ = [
    "AttentionBwOpBase",
    "AttentionFwOpBase",
    "AttentionOp",
    "AttentionOpBase",
    "Context",
    "Gradients",
    "Inputs",
    "ScaledTensor",
    "_is_bias_type_supported_in_BMK",
    "bmk2bmhk",
    "pack_fp8_tensorwise_per_head",
]


def _is_bias_type_supported_in_BMK(attn_bias_type: Any) -> bool:
    """By upstream, which needs an axis of heads for the other masks."""
    return attn_bias_type in (type(None), Tensor, masks.LowerTriangularMask)


def bmk2bmhk(tensor: Tensor, num_heads: int) -> Tensor:
    return tensor if tensor.dim() == 4 else tensor.unflatten(0, (-1, num_heads)).transpose(1, 2)


class ScaledTensor(Tensor):
    """fp8 values with their scale. Attention dequantizes them."""

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]
    scale: Tensor
    dequant_func: Callable[[Tensor, Tensor], Tensor]
    original_dtype: torch.dtype

    def __new__(
        cls,
        data: Tensor,
        scale: Tensor,
        dequant_func: Callable[[Tensor, Tensor], Tensor],
        original_dtype: torch.dtype,
        require_grad: bool = False,
    ) -> "ScaledTensor":
        made = Tensor._make_subclass(cls, data, require_grad)
        made.scale, made.dequant_func, made.original_dtype = scale, dequant_func, original_dtype
        return made

    def dequantize(self) -> Tensor:
        return self.dequant_func(self.float(), self.scale).to(self.original_dtype)

    def unpack(self) -> tuple[Tensor, Tensor]:
        return self.data, self.scale


def _scale_each_head(x: Tensor, scale: Tensor) -> Tensor:
    return x * (scale[:, None, :, None] if scale.dim() == 2 else scale)


def pack_fp8_tensorwise_per_head(
    x: Tensor, scale: Tensor | float, original_dtype: torch.dtype
) -> ScaledTensor:
    """`scale` is (batch, heads), or one number."""
    scale = scale if isinstance(scale, Tensor) else x.new_full((1,), scale, dtype=torch.float32)
    return ScaledTensor(x, scale, _scale_each_head, original_dtype)


@dataclass
class Inputs:
    query: Tensor
    key: Tensor
    value: Tensor
    attn_bias: Any = None
    p: float = 0.0
    scale: float | None = None
    output_dtype: torch.dtype | None = None
    is_partial: bool = False

    @property
    def device(self) -> torch.device:
        return self.query.device

    @property
    def scale_float(self) -> float:
        return self.query.shape[-1] ** -0.5 if self.scale is None else self.scale


@dataclass
class Context:
    lse: Tensor
    out: Tensor
    op_bw: type["AttentionBwOpBase"] | None = None
    rng_state: Any = None
    qkv_share_storage: bool = False


@dataclass
class Gradients:
    dq: Tensor
    dk: Tensor
    dv: Tensor
    db: Tensor | None = None


class AttentionOpBase:
    NAME = "offroad"
    OPERATOR_CATEGORY = "memory_efficient_attention"
    SUPPORTED_DEVICES: ClassVar = set(DEVICES)
    SUPPORTED_DTYPES: ClassVar = {torch.float32, torch.bfloat16, torch.float16}
    SUPPORTED_ATTN_BIAS_TYPES: ClassVar = (
        *(type(None), Tensor),
        *(getattr(masks, name) for name in masks.__all__ if "Mask" in name),
    )
    SUPPORTED_MIN_K, SUPPORTED_MAX_K = 1, torch.inf
    CUDA_MINIMUM_COMPUTE_CAPABILITY, CUDA_MAXIMUM_COMPUTE_CAPABILITY = (0, 0), None
    SUPPORTS_DROPOUT = SUPPORTS_CUSTOM_SCALE = SUPPORTS_DIFFERENT_VALUE_EMBED = SUPPORTS_OUTPUT_DTYPE = True
    SUPPORTS_PARTIAL = SUPPORTS_BMGHK = IS_DETERMINISTIC = VARLEN_LSE_PACKED = True
    _TEST_BATCH_SIZES, _TEST_K = (1, 300), (32, 128)  # upstream's tests draw their shapes from these

    @classmethod
    def is_available(cls) -> bool:
        return True

    @classmethod
    def shape_not_supported_reasons(cls, Mq: int, Mkv: int, K: int, Kv: int) -> list[str]:
        return [] if min(K, Kv) >= cls.SUPPORTED_MIN_K else ["a head is empty"]

    @classmethod
    def not_supported_reasons(cls, d: Any) -> list[str]:
        return []

    @classmethod
    def supports(cls, inputs: Any) -> bool:
        return not cls.not_supported_reasons(inputs)


class AttentionFwOpBase(AttentionOpBase):
    # What upstream allows its kernels. Programs check results against these.
    ERROR_ATOL: ClassVar = {torch.float32: 3e-4, torch.float16: 4e-3, torch.bfloat16: 2e-2}
    ERROR_RTOL: ClassVar = {torch.float32: 2e-5, torch.float16: 4e-4, torch.bfloat16: 5e-3}

    @classmethod
    def apply(cls, inp: Inputs, needs_gradient: bool) -> tuple[Tensor, Context | None]:
        key, value = inp.key, inp.value
        scales: list[Any] = [getattr(inp, f"{part}_fp8_scale_shift", None) for part in "kv"]
        if (scales[0] is None) != (scales[1] is None):
            raise InputError("k_fp8_scale_shift and v_fp8_scale_shift must be given together")
        if scales[0] is not None:
            key, value = (
                from_fp8(key, scales[0], inp.query.dtype),
                from_fp8(value, scales[1], inp.query.dtype),
            )
        out, lse = attend(
            inp.query, key, value, inp.attn_bias, inp.p, inp.scale, inp.output_dtype, needs_gradient
        )
        return out, Context(lse, out) if needs_gradient else None


class AttentionBwOpBase(AttentionOpBase):
    ERROR_ATOL: ClassVar = {torch.float32: 9e-4, torch.float16: 0.2, torch.bfloat16: 0.9}
    ERROR_RTOL: ClassVar = {torch.float32: 1e-4, torch.float16: 2e-2, torch.bfloat16: 0.1}

    @classmethod
    def apply(cls, ctx: Context, inp: Inputs, grad: Tensor) -> Gradients:
        refuse(**{"a gradient for attn_bias": getattr(inp.attn_bias, "requires_grad", False)})
        return Gradients(
            *memory_efficient_attention_backward(
                grad, ctx.out, ctx.lse, inp.query, inp.key, inp.value, inp.attn_bias, inp.p, inp.scale
            )
        )


AttentionOp = tuple[type[AttentionFwOpBase] | None, type[AttentionBwOpBase] | None]
