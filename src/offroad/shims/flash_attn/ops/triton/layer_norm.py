"""FlashAttention's fused add and norm."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from offroad.shims._add_norm import RMSNorm
from offroad.shims._add_norm import add_norm as layer_norm_fn
from offroad.shims._add_norm import add_norm_linear as layer_norm_linear_fn
from offroad.shims._plain_norms import add_norm_ref

__all__ = [
    "RMSNorm",
    "layer_norm_fn",
    "layer_norm_linear_fn",
    "layer_norm_ref",
    "rms_norm_fn",
    "rms_norm_ref",
]
KERNELS = ["layer_norm_fn", "layer_norm_linear_fn", "rms_norm_fn"]


def rms_norm_fn(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    residual: Tensor | None = None,
    x1: Tensor | None = None,
    weight1: Tensor | None = None,
    bias1: Tensor | None = None,
    eps: float = 1e-6,
    dropout_p: float = 0.0,
    rowscale: Tensor | None = None,
    prenorm: bool = False,
    residual_in_fp32: bool = False,
    zero_centered_weight: bool = False,
    return_dropout_mask: bool = False,
    out_dtype: torch.dtype | None = None,
    out: Tensor | None = None,
    residual_out: Tensor | None = None,
) -> Any:
    return layer_norm_fn(
        x, weight, bias, residual, x1, weight1, bias1, eps, dropout_p, rowscale, prenorm, residual_in_fp32,
        zero_centered_weight, True, return_dropout_mask, out_dtype, out, residual_out,
    )  # fmt: skip


def _reference(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    residual: Tensor | None = None,
    x1: Tensor | None = None,
    weight1: Tensor | None = None,
    bias1: Tensor | None = None,
    eps: float = 1e-6,
    dropout_p: float = 0.0,
    rowscale: Tensor | None = None,
    prenorm: bool = False,
    zero_centered_weight: bool = False,
    dropout_mask: Tensor | None = None,
    dropout_mask1: Tensor | None = None,
    upcast: bool = False,
    *,
    is_rms_norm: bool,
) -> Any:
    if zero_centered_weight:
        weight = (weight.float() if upcast else weight) + 1
        weight1 = None if weight1 is None else (weight1.float() if upcast else weight1) + 1
    return add_norm_ref(
        x, weight, bias, residual, x1, weight1, bias1, eps, dropout_p, rowscale, prenorm, dropout_mask,
        dropout_mask1, upcast, is_rms_norm=is_rms_norm,
    )  # fmt: skip


layer_norm_ref = partial(_reference, is_rms_norm=False)
rms_norm_ref = partial(_reference, is_rms_norm=True)
