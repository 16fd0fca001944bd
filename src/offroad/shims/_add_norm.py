"""The fused add and norm that flash_attn, mamba_ssm and fla each carry a copy of."""

from typing import Any

import torch
from torch import Tensor, nn

from offroad.base.errors import InputError
from offroad.ops.norm import norm
from offroad.shims._common import check_out, overwrite, refuse


def dtype_of_sum(x: Tensor, residual: Tensor | None, in_fp32: bool) -> torch.dtype:
    """`in_fp32` only decides how a residual stream starts."""
    if residual is not None:
        return residual.dtype
    return torch.float32 if in_fp32 else x.dtype


def _branches(x: Tensor, x1: Tensor | None, rowscale: Tensor | None, dropout_p: float) -> Tensor:
    """What is added to the residual, in fp32."""
    total = x.float()
    if rowscale is not None:
        if x1 is not None:
            raise InputError("rowscale cannot be combined with x1")
        if rowscale.numel() != x.shape[:-1].numel():
            raise InputError(f"rowscale must have shape {tuple(x.shape[:-1])}, not {tuple(rowscale.shape)}")
        total = total * rowscale.reshape(*x.shape[:-1], 1)
    total = nn.functional.dropout(total, dropout_p)
    if x1 is None:
        return total
    if x1.shape != x.shape:
        raise InputError(f"x1 must have shape {tuple(x.shape)}, not {tuple(x1.shape)}")
    return total + nn.functional.dropout(x1.float(), dropout_p)


def add_norm(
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
    residual_in_fp32: bool = False,
    zero_centered_weight: bool = False,
    is_rms_norm: bool = False,
    return_dropout_mask: bool = False,
    out_dtype: torch.dtype | None = None,
    out: Tensor | None = None,
    residual_out: Tensor | None = None,
) -> Any:
    """Normalise r = x * rowscale + x1 + residual, before r is rounded.

    Returns y, followed by a second result if there is a `weight1`, by r if `prenorm`, and by two
    Nones for the masks of a dropout that did not happen if those are asked for.
    """
    refuse(return_dropout_mask=bool(return_dropout_mask and dropout_p))
    if not isinstance(x, Tensor):
        raise InputError(f"x must be a tensor, not {type(x).__name__}")
    dtype = out_dtype or x.dtype
    sum_dtype = dtype_of_sum(x, residual, residual_in_fp32)
    if out is not None:
        dtype = getattr(out, "dtype", dtype)
        check_out("out", out, x.shape, dtype, x.device)
    if residual_out is not None:
        sum_dtype = getattr(residual_out, "dtype", sum_dtype)
        check_out("residual_out", residual_out, x.shape, sum_dtype, x.device)
    if x1 is not None or rowscale is not None or dropout_p:
        x = _branches(x, x1, rowscale, dropout_p)
    if zero_centered_weight:
        weight, weight1 = (None if w is None else w.float() + 1 for w in (weight, weight1))

    kind = "rms" if is_rms_norm else "layer"
    y, total = norm(
        x, weight, bias, kind=kind, eps=eps, residual=residual, dtype=dtype,
        sum_dtype=sum_dtype if prenorm or residual_out is not None else None,
    )  # fmt: skip
    second: tuple[Tensor, ...] = ()
    if weight1 is not None:
        names = "weight=weight1 bias=bias1"
        second = norm(x, weight1, bias1, kind=kind, eps=eps, residual=residual, dtype=dtype, _names=names)[:1]
    if out is not None:
        y = overwrite(out, y)
    if residual_out is not None and total is not None:
        total = overwrite(residual_out, total)
    more = (*second, *([total] if prenorm else []), *([None, None] if return_dropout_mask else []))
    return (y, *more) if more else y


def project_first(results: Any, weight: Tensor, bias: Tensor | None) -> Any:
    """A linear layer on a norm's result, whose dtype it takes. The sum that follows with `prenorm` is passed on."""
    if isinstance(results, tuple):
        return project_first(results[0], weight, bias), *results[1:]
    return nn.functional.linear(
        results, weight.to(results.dtype), None if bias is None else bias.to(results.dtype)
    )


def add_norm_linear(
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
    results = add_norm(
        x, norm_weight, norm_bias, residual, eps=eps, prenorm=prenorm, residual_in_fp32=residual_in_fp32,
        is_rms_norm=is_rms_norm,
    )  # fmt: skip
    return project_first(results, linear_weight, linear_bias)


class RMSNorm(nn.Module):
    bias: Tensor | None

    def __init__(
        self,
        hidden_size: int,
        eps: float = 1e-5,
        dropout_p: float = 0.0,
        zero_centered_weight: bool = False,
        device: Any = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        self.eps, self.zero_centered_weight = eps, zero_centered_weight
        self.drop = nn.Dropout(dropout_p) if dropout_p > 0 else None
        self.weight = nn.Parameter(torch.empty(hidden_size, device=device, dtype=dtype))
        self.register_parameter("bias", None)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        nn.init.constant_(self.weight, 0.0 if self.zero_centered_weight else 1.0)

    def forward(
        self, x: Tensor, residual: Tensor | None = None, prenorm: bool = False, residual_in_fp32: bool = False
    ) -> Any:
        dropout_p = 0.0
        if self.training and self.drop:  # the module only holds the rate: dropout is fused into the sum
            dropout_p = self.drop.p
        return _add_norm_of(
            self, x, residual, dropout_p=dropout_p, prenorm=prenorm, residual_in_fp32=residual_in_fp32
        )


def _add_norm_of(layer: nn.LayerNorm | RMSNorm, x: Tensor, residual: Tensor | None, **options: Any) -> Any:
    """`add_norm` with the kind of norm, the parameters and the settings that the layer holds."""
    options["is_rms_norm"] = isinstance(layer, RMSNorm)
    options["zero_centered_weight"] = getattr(layer, "zero_centered_weight", False)
    return add_norm(x, layer.weight, layer.bias, residual, eps=layer.eps, **options)


def add_then_norm(
    layer: Any, x: Tensor, residual: Tensor | None, fused: bool, in_fp32: bool
) -> tuple[Tensor, Tensor]:
    """A block's norm of x + residual, and that sum.

    Fusing normalises the sum before it is rounded. A norm of another class is called as it is.
    """
    if fused and isinstance(layer, nn.LayerNorm | RMSNorm):
        return _add_norm_of(layer, x, residual, prenorm=True, residual_in_fp32=in_fp32)
    total = x if residual is None else x + residual
    weight = getattr(layer, "weight", None)
    return layer(total.to(x.dtype if weight is None else weight.dtype)), total.float() if in_fp32 else total
