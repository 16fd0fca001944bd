"""FlashAttention's older layer norms."""

from torch import Tensor

from offroad.shims._add_norm import add_norm
from offroad.shims._dropout_norm import DropoutAddNorm, Functions

KERNELS = [
    "dropout_add_layer_norm",
    "dropout_add_layer_norm_parallel_residual",
    "dropout_add_layer_norm_subset",
    "layer_norm",
]
__all__ = ["DropoutAddLayerNorm", *KERNELS]  # noqa: PLE0604


def layer_norm(x: Tensor, weight: Tensor, bias: Tensor | None, epsilon: float) -> Tensor:
    return add_norm(x, weight, bias, eps=epsilon)


class DropoutAddLayerNorm(DropoutAddNorm):
    _functions = Functions(is_rms_norm=False)


dropout_add_layer_norm = DropoutAddLayerNorm._functions.dropout_add
dropout_add_layer_norm_parallel_residual = DropoutAddLayerNorm._functions.parallel_residual
dropout_add_layer_norm_subset = DropoutAddLayerNorm._functions.subset
