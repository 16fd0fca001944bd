"""mamba-ssm's fused add and norm."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from offroad.shims import _add_norm
from offroad.shims._add_norm import add_norm
from offroad.shims._add_norm import add_norm_linear as layer_norm_linear_fn
from offroad.shims._plain_norms import add_norm_ref

__all__ = [
    "LayerNormFn",
    "LayerNormLinearFn",
    "RMSNorm",
    "_layer_norm_fwd",
    "layer_norm_fn",
    "layer_norm_linear_fn",
    "layer_norm_ref",
    "rms_norm_fn",
    "rms_norm_ref",
]
KERNELS = ["layer_norm_fn", "layer_norm_linear_fn", "rms_norm_fn"]

layer_norm_ref = partial(add_norm_ref, is_rms_norm=False)
rms_norm_ref = partial(add_norm_ref, is_rms_norm=True)


def layer_norm_fn(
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
    is_rms_norm: bool = False,
    return_dropout_mask: bool = False,
) -> Any:
    return add_norm(
        x, weight, bias, residual, x1, weight1, bias1, eps, dropout_p, rowscale, prenorm, residual_in_fp32,
        is_rms_norm=is_rms_norm, return_dropout_mask=return_dropout_mask,
    )  # fmt: skip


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
    return_dropout_mask: bool = False,
) -> Any:
    return layer_norm_fn(
        x, weight, bias, residual, x1, weight1, bias1, eps, dropout_p, rowscale, prenorm, residual_in_fp32,
        True, return_dropout_mask,
    )  # fmt: skip


def _layer_norm_fwd(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    eps: float,
    residual: Tensor | None = None,
    *,
    out_dtype: torch.dtype | None = None,
    residual_dtype: torch.dtype | None = None,
    is_rms_norm: bool = False,
) -> tuple[Tensor | None, ...]:
    """Copies of the scan's wrapper call this. Of upstream's eight results, those for its backward are None."""
    y, total = add_norm(
        x, weight, bias, residual, eps=eps, prenorm=True, residual_in_fp32=residual_dtype is not None,
        is_rms_norm=is_rms_norm, out_dtype=out_dtype,
    )  # fmt: skip
    total = total if residual is not None else total.to(residual_dtype or x.dtype)
    return y, None, None, None, total, None, None, None


class LayerNormFn:
    """Upstream's is an autograd Function. The op has its own gradient."""

    apply = staticmethod(layer_norm_fn)


class LayerNormLinearFn:
    apply = staticmethod(layer_norm_linear_fn)


class RMSNorm(_add_norm.RMSNorm):
    def __init__(
        self,
        hidden_size: int,
        eps: float = 1e-5,
        dropout_p: float = 0.0,
        device: Any = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(hidden_size, eps, dropout_p, device=device, dtype=dtype)
