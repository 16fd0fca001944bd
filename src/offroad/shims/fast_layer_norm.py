"""The compiled module of `apex.contrib.layer_norm`."""

from torch import Tensor

from offroad.shims._extension import check_shape, training_only
from offroad.shims.fused_layer_norm_cuda import forward_affine_mixed_dtypes

KERNELS = ["ln_fwd"]
__all__ = ["ln_bwd", "ln_fwd"]

ln_bwd = training_only("ln_bwd")


def ln_fwd(x: Tensor, gamma: Tensor, beta: Tensor, epsilon: float) -> list[Tensor]:
    check_shape("x", x, "rows", "columns")
    return forward_affine_mixed_dtypes(x, x.shape[1:], gamma, beta, epsilon)
