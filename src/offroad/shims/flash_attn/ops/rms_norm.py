"""FlashAttention's older RMS norms."""

from typing import Any

import torch
from torch import Tensor

from offroad.shims import _add_norm
from offroad.shims._dropout_norm import DropoutAddNorm, Functions

KERNELS = [
    "dropout_add_rms_norm",
    "dropout_add_rms_norm_parallel_residual",
    "dropout_add_rms_norm_subset",
    "rms_norm",
]
__all__ = ["DropoutAddRMSNorm", "RMSNorm", *KERNELS]  # noqa: PLE0604


def rms_norm(x: Tensor, weight: Tensor, epsilon: float) -> Tensor:
    return _add_norm.add_norm(x, weight, None, eps=epsilon, is_rms_norm=True)


class RMSNorm(_add_norm.RMSNorm):
    def __init__(
        self, hidden_size: int, eps: float = 1e-5, device: Any = None, dtype: torch.dtype | None = None
    ) -> None:
        super().__init__(hidden_size, eps, device=device, dtype=dtype)


class DropoutAddRMSNorm(DropoutAddNorm):
    _functions = Functions(is_rms_norm=True)


dropout_add_rms_norm = DropoutAddRMSNorm._functions.dropout_add
dropout_add_rms_norm_parallel_residual = DropoutAddRMSNorm._functions.parallel_residual
dropout_add_rms_norm_subset = DropoutAddRMSNorm._functions.subset
