"""The compiled module of flash-attn's `csrc/layer_norm`."""

from typing import Any

import torch
from torch import Tensor

from offroad.base.errors import InputError
from offroad.ops.norm import norm
from offroad.shims._add_norm import dtype_of_sum
from offroad.shims._extension import check_shape, statistics, training_only

KERNELS = ["dropout_add_ln_fwd", "dropout_add_ln_parallel_residual_fwd"]
__all__ = [
    "dropout_add_ln_bwd",
    "dropout_add_ln_fwd",
    "dropout_add_ln_parallel_residual_bwd",
    "dropout_add_ln_parallel_residual_fwd",
]

dropout_add_ln_bwd = training_only("dropout_add_ln_bwd")
dropout_add_ln_parallel_residual_bwd = training_only("dropout_add_ln_parallel_residual_bwd")


def _normed(
    total: Tensor, gamma: Tensor, beta: Tensor | None, eps: float, is_rms: bool, dtype: torch.dtype
) -> Tensor:
    kind = "rms" if is_rms else "layer"
    return norm(
        total, gamma, beta, kind=kind, eps=eps, dtype=dtype, _names="weight=gamma bias=beta eps=epsilon"
    )[0]


def _dropped(x: Tensor, dropout_p: float, generator: Any) -> tuple[Tensor, Tensor | None]:
    """In fp32, with the mask of what is kept."""
    if not 0 <= dropout_p < 1:
        raise InputError(f"dropout_p must be at least 0 and less than 1, not {dropout_p}")
    if not dropout_p:
        return x.float(), None
    kept = torch.rand(x.shape, generator=generator, dtype=torch.float32, device=x.device) >= dropout_p
    return torch.where(kept, x.float() / (1 - dropout_p), 0), kept.to(torch.uint8)


def _spread(x: Tensor, numbers: Tensor) -> Tensor:
    """Rows are numbered from 1, and 0 stands for a row of zeros."""
    return torch.nn.functional.pad(x, (0, 0, 1, 0)).index_select(0, numbers.clamp(min=0))


def _picked(z: Tensor, numbers: Tensor, count: int) -> Tensor:
    """The inverse of `_spread`."""
    return z.new_zeros(count + 1, z.shape[1]).index_copy(0, numbers.clamp(min=0).long(), z)[1:]


def dropout_add_ln_fwd(
    x0: Tensor,
    residual: Tensor | None,
    gamma: Tensor,
    beta_: Tensor | None,
    rowscale_: Tensor | None,
    colscale_: Tensor | None,
    x0_subset_: Tensor | None,
    z_subset_: Tensor | None,
    dropout_p: float,
    epsilon: float,
    rowscale_const: float,
    z_numrows: int,
    gen_: Any,
    residual_in_fp32: bool = False,
    is_rms_norm: bool = False,
) -> list[Tensor | None]:
    """The norm, the sum unless it is x0 itself, the dropout's mask, and the two statistics."""
    check_shape("x0", x0, "rows", "columns")
    check_shape("x0_subset", x0_subset_, "rows")
    if (x0_subset_ is None) != (z_subset_ is None):
        raise InputError("x0_subset and z_subset must be given together")
    if x0_subset_ is not None and rowscale_ is not None:
        raise InputError("rowscale cannot be combined with x0_subset, whose scale is rowscale_const")
    rows, columns = len(x0 if x0_subset_ is None else x0_subset_), x0.shape[1]
    check_shape("residual", residual, rows, columns)
    check_shape("rowscale", rowscale_, rows)
    check_shape("colscale", colscale_, columns)
    check_shape("z_subset", z_subset_, rows)

    total, mask = _dropped(x0, dropout_p, gen_)
    if x0_subset_ is not None:
        total = _spread(total, x0_subset_) * rowscale_const
    if rowscale_ is not None:
        total = total * rowscale_[:, None]
    if colscale_ is not None:
        total = total * colscale_
    if residual is not None:
        total = total + residual
    z = _normed(total, gamma, beta_, epsilon, is_rms_norm, x0.dtype)
    sum_dtype = dtype_of_sum(x0, residual, residual_in_fp32)
    is_x0 = sum_dtype == x0.dtype and all(
        x is None for x in (residual, rowscale_, colscale_, x0_subset_, mask)
    )
    return [
        z if z_subset_ is None else _picked(z, z_subset_, z_numrows),
        None if is_x0 else total.to(sum_dtype),
        mask,
        *statistics(total, epsilon, not is_rms_norm),
    ]


def dropout_add_ln_parallel_residual_fwd(
    x0: Tensor,
    x1_: Tensor | None,
    residual: Tensor | None,
    gamma0: Tensor,
    beta0_: Tensor | None,
    gamma1_: Tensor | None,
    beta1_: Tensor | None,
    dropout_p: float,
    epsilon: float,
    gen_: Any,
    residual_in_fp32: bool = False,
    is_rms_norm: bool = False,
) -> list[Tensor | None]:
    """As `dropout_add_ln_fwd`, with two norms and two masks."""
    check_shape("x0", x0, "rows", "columns")
    check_shape("x1", x1_, *x0.shape)
    check_shape("residual", residual, *x0.shape)
    first, mask0 = _dropped(x0, dropout_p, gen_)
    second, mask1 = (None, None) if x1_ is None else _dropped(x1_, dropout_p, gen_)
    addends = [x for x in (second, residual) if x is not None]
    total, sum_dtype = sum(addends, first), dtype_of_sum(x0, residual, residual_in_fp32)
    return [
        _normed(total, gamma0, beta0_, epsilon, is_rms_norm, x0.dtype),
        None if gamma1_ is None else _normed(total, gamma1_, beta1_, epsilon, is_rms_norm, x0.dtype),
        total.to(sum_dtype) if addends or dropout_p or sum_dtype != x0.dtype else None,
        mask0,
        mask1,
        *statistics(total, epsilon, not is_rms_norm),
    ]
