"""FlashAttention's activations. Each rounds once, as a fused kernel does."""

import torch
from torch import Tensor, nn

__all__ = [
    "bias_gelu",
    "bias_gelu_impl",
    "fast_gelu_impl",
    "gelu_fwd",
    "sqrelu_fwd",
    "swiglu",
    "swiglu_fwd",
]
KERNELS = ["swiglu"]


def _wide(x: Tensor) -> Tensor:
    return x.to(torch.promote_types(x.dtype, torch.float32))


def gelu_fwd(x: Tensor) -> Tensor:
    return nn.functional.gelu(x, approximate="tanh")


def bias_gelu(y: Tensor, bias: Tensor) -> Tensor:
    return gelu_fwd(_wide(y) + bias).to(y.dtype)


def sqrelu_fwd(x: Tensor) -> Tensor:
    return x.relu().square()


def swiglu(x: Tensor, y: Tensor) -> Tensor:
    return (nn.functional.silu(_wide(x)) * y).to(torch.promote_types(x.dtype, y.dtype))


bias_gelu_impl, fast_gelu_impl, swiglu_fwd = bias_gelu, gelu_fwd, swiglu
