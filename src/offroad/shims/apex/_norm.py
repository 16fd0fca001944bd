"""A layer or RMS norm over any number of last axes."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from offroad.base.errors import InputError
from offroad.ops.norm import norm
from offroad.shims._extension import check_shape


def normed(
    kind: str,
    x: Tensor,
    shape: Sequence[int],
    weight: Tensor | None,
    bias: Tensor | None,
    eps: float,
    mixed: bool = False,
) -> Tensor:
    """The result has the dtype of x or, if `mixed`, of the weight."""
    if not isinstance(x, Tensor):
        raise InputError(f"input must be a tensor, not {type(x).__name__}")
    if not isinstance(shape, Sequence) or not shape or x.shape[-len(shape) :] != tuple(shape):
        raise InputError(f"normalized_shape = {shape} is not the last axes of input, {tuple(x.shape)}")
    check_shape("weight", weight, *shape)
    check_shape("bias", bias, *shape)
    dtype = weight.dtype if mixed and weight is not None else x.dtype
    # A model being exported must hold only torch's own operators.
    exporting = torch.compiler.is_exporting() or (
        not torch.compiler.is_compiling() and torch._C._is_tracing()
    )
    if exporting or torch.float64 in (x.dtype, getattr(weight, "dtype", None)):
        return in_torch(kind, x, list(shape), weight, bias, eps).to(dtype)
    if len(shape) == 1:
        return norm(x, weight, bias, kind=kind, eps=eps, dtype=dtype, _names="x=input")[0]
    weight, bias = (None if each is None else each.flatten() for each in (weight, bias))
    rows = x.flatten(-len(shape))
    return norm(rows, weight, bias, kind=kind, eps=eps, dtype=dtype, _names="x=input")[0].view(x.shape)


def in_torch(
    kind: str, x: Tensor, shape: list[int], weight: Tensor | None, bias: Tensor | None, eps: float
) -> Tensor:
    """In fp32 or wider. TorchScript compiles this."""
    y = x if x.dtype == torch.float64 else x.float()
    if kind == "layer":
        y = F.layer_norm(y, shape, None, None, eps)
    else:
        y = y * torch.rsqrt((y * y).mean([-1 - axis for axis in range(len(shape))], keepdim=True) + eps)
    if weight is not None:
        y = y * weight
    return y if bias is None else y + bias
