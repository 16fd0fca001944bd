"""RMS and layer norms. The `_quant` ones write `norm / scale` to an fp8 tensor."""

import torch
import torch.nn.functional as F
from torch import Tensor

from offroad.base.errors import InputError
from offroad.ops._checks import FLOATS
from offroad.ops.norm import norm
from offroad.shims._common import check_out, overwrite, refuse
from offroad.shims.flashinfer._dit import (
    fused_dit_gate_residual_layernorm_gamma_beta,
    fused_dit_gate_residual_layernorm_scale_shift,
    fused_dit_residual_layernorm_scale_shift,
)
from offroad.shims.flashinfer._later import KEYWORDS, later_keywords
from offroad.shims.flashinfer._tensors import FP8, check, check_writable, saturated

__all__ = [
    "fused_add_rmsnorm",
    "fused_add_rmsnorm_quant",
    "fused_dit_gate_residual_layernorm_gamma_beta",
    "fused_dit_gate_residual_layernorm_scale_shift",
    "fused_dit_residual_layernorm_scale_shift",
    "fused_rmsnorm_silu",
    "gemma_fused_add_rmsnorm",
    "gemma_rmsnorm",
    "layernorm",
    "layernorm_quant",
    "rmsnorm",
    "rmsnorm_quant",
]
KERNELS, OLDER_KEYWORDS = __all__, KEYWORDS

_NAMES = "x=input"
_LAYER_NAMES = "x=input weight=gemma bias=beta"  # upstream's spelling of gamma


def _one_plus(weight: Tensor) -> Tensor:
    check("weight", weight, ["dim"])
    return 1 + weight.float()


def _write_scaled(out: Tensor, normed: Tensor, scale: float | Tensor) -> Tensor:
    check("out", out, normed.shape, (*FP8, *FLOATS), normed.device)
    check_writable(out=out)
    if isinstance(scale, Tensor):
        if scale.numel() != 1:
            raise InputError(f"scale must hold one number, not {scale.numel()}")
        scale = scale.to(normed.device, torch.float32).reshape(())
    return overwrite(out, saturated(normed.detach() / scale, out.dtype))


@later_keywords
def rmsnorm(
    input: Tensor,
    weight: Tensor,
    eps: float = 1e-6,
    out: Tensor | None = None,
    enable_pdl: bool | None = None,
) -> Tensor:
    normed, _ = norm(input, weight, eps=eps, _names=_NAMES)
    if out is None:
        return normed
    check_out("out", out, normed.shape, normed.dtype, normed.device)
    return overwrite(out, normed)


def gemma_rmsnorm(
    input: Tensor,
    weight: Tensor,
    eps: float = 1e-6,
    out: Tensor | None = None,
    enable_pdl: bool | None = None,
) -> Tensor:
    return rmsnorm(input, _one_plus(weight), eps, out)


def _added(
    input: Tensor, residual: Tensor, weight: Tensor, eps: float, dtype: torch.dtype | None
) -> tuple[Tensor, Tensor]:
    check("residual", residual, None)
    check_writable(residual=residual)
    normed, total = norm(
        input, weight, eps=eps, residual=residual, dtype=dtype, sum_dtype=residual.dtype, _names=_NAMES
    )
    assert total is not None
    return normed, total


def fused_add_rmsnorm(
    input: Tensor, residual: Tensor, weight: Tensor, eps: float = 1e-6, enable_pdl: bool | None = None
) -> None:
    """`residual` becomes the sum, and `input` its norm."""
    normed, total = _added(input, residual, weight, eps, None)
    check_writable(input=input)
    overwrite(residual, total)
    overwrite(input, normed)


def gemma_fused_add_rmsnorm(
    input: Tensor, residual: Tensor, weight: Tensor, eps: float = 1e-6, enable_pdl: bool | None = None
) -> None:
    fused_add_rmsnorm(input, residual, _one_plus(weight), eps)


def layernorm(input: Tensor, gemma: Tensor, beta: Tensor, eps: float = 1e-6) -> Tensor:
    return norm(input, gemma, beta, kind="layer", eps=eps, _names=_LAYER_NAMES)[0]


def rmsnorm_quant(
    out: Tensor,
    input: Tensor,
    weight: Tensor,
    scale: float | Tensor,
    eps: float = 1e-6,
    enable_pdl: bool | None = None,
) -> None:
    _write_scaled(out, norm(input, weight, eps=eps, dtype=torch.float32, _names=_NAMES)[0], scale)


def fused_add_rmsnorm_quant(
    out: Tensor,
    input: Tensor,
    residual: Tensor,
    weight: Tensor,
    scale: float | Tensor,
    eps: float = 1e-6,
    enable_pdl: bool | None = None,
) -> None:
    normed, total = _added(input, residual, weight, eps, torch.float32)
    _write_scaled(out, normed, scale)
    overwrite(residual, total)


@later_keywords
def layernorm_quant(
    out: Tensor, input: Tensor, gemma: Tensor, beta: Tensor, scale: float | Tensor, eps: float = 1e-6
) -> None:
    normed, _ = norm(input, gemma, beta, kind="layer", eps=eps, dtype=torch.float32, _names=_LAYER_NAMES)
    _write_scaled(out, normed, scale)


def fused_rmsnorm_silu(
    input: Tensor,
    weight: Tensor,
    eps: float = 1e-6,
    out: Tensor | None = None,
    block_scale: Tensor | None = None,
) -> Tensor:
    refuse(block_scale=block_scale)
    result = F.silu(norm(input, weight, eps=eps, dtype=torch.float32, _names=_NAMES)[0])
    return result.to(input.dtype) if out is None else _write_scaled(out, result, 1.0)
