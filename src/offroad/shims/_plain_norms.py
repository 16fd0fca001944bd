"""The norms' `*_ref` functions of mamba_ssm and fla, in plain torch. Without `upcast` they compute in x's dtype."""

from typing import Any

import torch.nn.functional as F
from torch import Tensor

from offroad.base.errors import InputError


def _normalised(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    eps: float,
    is_rms: bool,
    group_size: int | None = None,
) -> Tensor:
    if not is_rms and group_size is None and weight is not None:
        return F.layer_norm(x.to(weight.dtype), x.shape[-1:], weight, bias, eps)
    groups = x.unflatten(-1, (-1, group_size or x.shape[-1]))
    groups = groups if is_rms else groups - groups.mean(-1, keepdim=True)
    y = (groups * (groups.square().mean(-1, keepdim=True) + eps).sqrt().reciprocal()).flatten(-2)
    y = y if weight is None else y * weight
    return y if bias is None else y + bias


def _in_fp32(wanted: bool, *tensors: Tensor | None) -> list[Any]:
    return [x.float() if wanted and x is not None else x for x in tensors]


def gated_rms_norm_ref(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    z: Tensor | None = None,
    eps: float = 1e-6,
    group_size: int | None = None,
    norm_before_gate: bool = True,
    upcast: bool = True,
) -> Tensor:
    y, z = _in_fp32(upcast, x, z)
    y = y if z is None or norm_before_gate else y * F.silu(z)
    weight, bias = _in_fp32(True, weight, bias)
    y = _normalised(y, weight, bias, eps, True, group_size)
    return (y * F.silu(z) if z is not None and norm_before_gate else y).to(x.dtype)


def add_norm_ref(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    residual: Tensor | None = None,
    x1: Tensor | None = None,
    weight1: Tensor | None = None,
    bias1: Tensor | None = None,
    eps: float = 1e-6,
    dropout_p: float = 0.0,
    rowscale: Tensor | None = None,
    prenorm: bool = False,
    dropout_mask: Tensor | None = None,
    dropout_mask1: Tensor | None = None,
    upcast: bool = False,
    *,
    is_rms_norm: bool,
    group_size: int | None = None,
) -> Any:
    def dropped(branch: Tensor, keep: Tensor | None) -> Tensor:
        return (
            F.dropout(branch, dropout_p) if keep is None or not dropout_p else branch * keep / (1 - dropout_p)
        )

    if x1 is not None and rowscale is not None:
        raise InputError("rowscale cannot be combined with x1")
    total, x1, residual, weight, bias, weight1, bias1 = _in_fp32(
        upcast, x, x1, residual, weight, bias, weight1, bias1
    )
    total = dropped(total if rowscale is None else total * rowscale[..., None], dropout_mask)
    total = total if x1 is None else total + dropped(x1, dropout_mask1)
    total = total if residual is None else (total + residual).to(total.dtype)
    affines = [(weight, bias)] if weight1 is None else [(weight, bias), (weight1, bias1)]
    results = [_normalised(total, w, b, eps, is_rms_norm, group_size).to(x.dtype) for w, b in affines]
    results += [total] if prenorm else []
    return results[0] if len(results) == 1 else tuple(results)
