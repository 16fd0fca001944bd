"""The norms of FlashAttention's `dropout_layer_norm` extension, which come as a layer and an RMS set."""

from typing import Any

import torch
from torch import Tensor, nn

from offroad.base.errors import InputError
from offroad.shims._add_norm import add_norm, dtype_of_sum
from offroad.shims._common import refuse


def _masks(x: Tensor, count: int, dropout_p: float) -> tuple[Tensor, ...]:
    """With no dropout, each keeps all."""
    refuse(return_dropout_mask=bool(dropout_p))
    return tuple(torch.ones_like(x, dtype=torch.uint8) for _ in range(count))


class Functions:
    def __init__(self, is_rms_norm: bool) -> None:
        self.is_rms_norm = is_rms_norm

    def dropout_add(
        self,
        x0: Tensor,
        residual: Tensor | None,
        weight: Tensor,
        bias: Tensor | None,
        dropout_p: float,
        epsilon: float,
        rowscale: Tensor | None = None,
        layerscale: Tensor | None = None,
        prenorm: bool = False,
        residual_in_fp32: bool = False,
        return_dropout_mask: bool = False,
    ) -> Any:
        masks = _masks(x0, 1, dropout_p) if return_dropout_mask else ()
        results = add_norm(
            x0 if layerscale is None else x0.float() * layerscale, weight, bias, residual, eps=epsilon,
            dropout_p=dropout_p, rowscale=rowscale, prenorm=prenorm, residual_in_fp32=residual_in_fp32,
            is_rms_norm=self.is_rms_norm, out_dtype=x0.dtype,
        )  # fmt: skip
        if prenorm and residual is None and not residual_in_fp32:
            results = results[0], results[1].to(x0.dtype)
        return (*(results if prenorm else [results]), *masks) if masks else results

    def subset(
        self,
        x0: Tensor,
        residual: Tensor | None,
        weight: Tensor,
        bias: Tensor | None,
        dropout_p: float,
        epsilon: float,
        layerscale: Tensor | None = None,
        x0_subset: Tensor | None = None,
        out_subset: Tensor | None = None,
        rowscale_const: float = 1.0,
        out_numrows: int = 0,
        prenorm: bool = False,
        residual_in_fp32: bool = False,
        return_dropout_mask: bool = False,
    ) -> Any:
        """A subset gives each row of the sum its row of `x0` or of the result, counted from 1, or 0 for none."""
        if x0_subset is None and out_subset is None:
            return self.dropout_add(
                x0, residual, weight, bias, dropout_p, epsilon, None, layerscale, prenorm, residual_in_fp32,
                return_dropout_mask,
            )  # fmt: skip
        if x0_subset is None or out_subset is None or x0_subset.shape != out_subset.shape:
            raise InputError("x0_subset and out_subset must be given together, and have one shape")
        masks = _masks(x0, 1, dropout_p) if return_dropout_mask else ()
        width, shape = x0.shape[-1], (-1, *x0.shape[1:])
        rows = x0.reshape(-1, width).float() * rowscale_const
        rows = nn.functional.pad(rows if layerscale is None else rows * layerscale, (0, 0, 1, 0))
        y, total = add_norm(
            rows[x0_subset.flatten()], weight, bias, None if residual is None else residual.reshape(-1, width),
            eps=epsilon, dropout_p=dropout_p, prenorm=True, is_rms_norm=self.is_rms_norm, out_dtype=x0.dtype,
        )  # fmt: skip
        # Rows that are left out all land on the first, which is then dropped.
        out = (
            y.new_zeros(out_numrows + 1, width).index_copy(0, out_subset.flatten().long(), y)[1:].view(shape)
        )
        total = total.to(dtype_of_sum(x0, residual, residual_in_fp32)).view(shape)
        results = (out, *([total] if prenorm else []), *masks)
        return results if len(results) > 1 else out

    def parallel_residual(
        self,
        x0: Tensor,
        x1: Tensor | None,
        residual: Tensor | None,
        weight0: Tensor,
        bias0: Tensor | None,
        weight1: Tensor | None,
        bias1: Tensor | None,
        dropout_p: float,
        epsilon: float,
        prenorm: bool = False,
        residual_in_fp32: bool = False,
        return_dropout_mask: bool = False,
    ) -> tuple[Tensor | None, ...]:
        """The second result is None without `weight1`."""
        masks = _masks(x0, 2, dropout_p) if return_dropout_mask else ()
        first, *second, total = add_norm(
            x0, weight0, bias0, residual, x1, weight1, bias1, epsilon, dropout_p, prenorm=True,
            residual_in_fp32=residual_in_fp32, is_rms_norm=self.is_rms_norm,
        )  # fmt: skip
        return (first, second[0] if second else None, total)[: 3 if prenorm else 2] + masks


class DropoutAddNorm(nn.Module):
    _functions: Functions
    bias: Tensor | None

    def __init__(
        self,
        hidden_size: int,
        prenorm: bool = False,
        p: float = 0.0,
        eps: float = 1e-5,
        residual_in_fp32: bool = False,
        device: Any = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        self.prenorm, self.p, self.eps, self.residual_in_fp32 = prenorm, p, eps, residual_in_fp32
        self.weight = nn.Parameter(torch.ones(hidden_size, device=device, dtype=dtype))
        bias = None if self._functions.is_rms_norm else nn.Parameter(torch.zeros_like(self.weight))
        self.register_parameter("bias", bias)

    def reset_parameters(self) -> None:
        nn.init.ones_(self.weight)
        if self.bias is not None:
            nn.init.zeros_(self.bias)

    def forward(self, x0: Tensor, residual: Tensor | None = None) -> Any:
        return self._functions.dropout_add(
            x0, residual, self.weight, self.bias, self.p if self.training else 0.0, self.eps,
            prenorm=self.prenorm, residual_in_fp32=self.residual_in_fp32,
        )  # fmt: skip
