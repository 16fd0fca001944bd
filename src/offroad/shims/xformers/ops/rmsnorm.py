"""xformers' RMS norm."""

import torch
from torch import Tensor, nn

from offroad.shims._add_norm import add_norm

KERNELS = ["rms_norm", "rms_norm_add"]
__all__ = ["RMSNorm", "rms_norm", "rms_norm_add"]


def rms_norm(x: Tensor, weight: Tensor | None, eps: float = 1e-6) -> Tensor:
    return add_norm(x, weight, None, eps=eps, is_rms_norm=True)


def rms_norm_add(x: Tensor, y: Tensor, weight: Tensor | None, eps: float = 1e-6) -> Tensor:
    """Adds `y` to `x` in place, and returns the norm of the sum."""
    return add_norm(y, weight, None, x, eps=eps, is_rms_norm=True, out_dtype=x.dtype, residual_out=x)


class RMSNorm(nn.Module):
    def __init__(self, dim: int, include_weight: bool = True, eps: float = 1e-6) -> None:
        super().__init__()
        self.eps, self.weight = eps, nn.Parameter(torch.ones(dim)) if include_weight else None

    def forward(self, x: Tensor) -> Tensor:
        return rms_norm(x, self.weight, self.eps)

    def increment_and_forward_(self, x: Tensor, y: Tensor) -> Tensor:
        return rms_norm_add(x, y, self.weight, self.eps)
