"""fla's L2 norm."""

import torch
from torch import Tensor, nn

from offroad.ops.norm import norm

__all__ = ["L2Norm", "L2NormFunction", "l2_norm", "l2norm", "l2norm_fwd"]
KERNELS = ["l2_norm", "l2norm"]


def l2norm(x: Tensor, eps: float = 1e-6, output_dtype: torch.dtype | None = None) -> Tensor:
    return norm(x, kind="l2", eps=eps, dtype=output_dtype, _names="dtype=output_dtype")[0]


l2_norm = l2norm


def l2norm_fwd(
    x: Tensor, eps: float = 1e-6, output_dtype: torch.dtype | None = None
) -> tuple[Tensor, Tensor]:
    """The result, and the factor of each row."""
    return l2norm(x, eps, output_dtype), (x.float().square().sum(-1) + eps).rsqrt()


class L2NormFunction:
    apply = staticmethod(l2norm)


class L2Norm(nn.Module):
    def __init__(self, eps: float = 1e-6, output_dtype: torch.dtype | None = None) -> None:
        super().__init__()
        self.eps, self.output_dtype = eps, output_dtype

    def forward(self, x: Tensor) -> Tensor:
        return l2norm(x, self.eps, self.output_dtype)
