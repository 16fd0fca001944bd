"""fla's activations."""

import torch
from torch import Tensor, nn

from offroad.shims.flash_attn.ops.activations import (
    bias_gelu,
    bias_gelu_impl,
    fast_gelu_impl,
    gelu_fwd,
    sqrelu_fwd,
    swiglu,
)

__all__ = [
    "ACT2FN",
    "_is_inner_contiguous",
    "bias_gelu",
    "bias_gelu_impl",
    "elu_p1",
    "fast_gelu_impl",
    "gelu_fwd",
    "logsigmoid",
    "powglu",
    "powglu_linear",
    "sigmoid",
    "sigmoidglu",
    "sigmoidglu_linear",
    "sqrelu",
    "sqrelu_fwd",
    "swiglu",
    "swiglu_linear",
    "swish",
]
KERNELS = [
    "logsigmoid",
    "powglu",
    "powglu_linear",
    "sigmoid",
    "sigmoidglu",
    "sigmoidglu_linear",
    "swiglu",
    "swiglu_linear",
    "swish",
]

sqrelu = sqrelu_fwd


def sigmoid(x: Tensor) -> Tensor:
    return x.sigmoid()


def swish(x: Tensor) -> Tensor:
    return nn.functional.silu(x)


def elu_p1(x: Tensor) -> Tensor:
    """elu(x) + 1, without the cancellation far below zero."""
    return torch.where(x >= 0, x + 1, x.clamp(max=0).exp())


def logsigmoid(x: Tensor, temperature: float = 1.0) -> Tensor:
    return nn.functional.logsigmoid(x) / temperature


def swiglu_linear(x: Tensor, y: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return nn.functional.linear(swiglu(x, y), weight, bias)


def sigmoidglu(x: Tensor, y: Tensor) -> Tensor:
    return (x.float().sigmoid() * y).to(x.dtype)


def sigmoidglu_linear(x: Tensor, y: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return nn.functional.linear(sigmoidglu(x, y), weight, bias)


def powglu(x: Tensor, y: Tensor, power: float = 3.0) -> Tensor:
    """SwiGLU, in which a positive x is raised to power / (sqrt(x) + 1)."""
    gate = x.float()
    base = torch.where(gate > 0, gate, 1)  # the other branch's gradient must be finite too
    return (torch.where(gate > 0, base ** (power / (base.sqrt() + 1)), gate) * gate.sigmoid() * y).to(x.dtype)


def powglu_linear(x: Tensor, y: Tensor, weight: Tensor, bias: Tensor | None, power: float = 3.0) -> Tensor:
    return nn.functional.linear(powglu(x, y, power), weight, bias)


def _is_inner_contiguous(x: Tensor) -> bool:
    """Whether x is dense rows, evenly spaced."""
    is_even = all(x.stride(i) == x.stride(i + 1) * x.shape[i + 1] for i in range(x.dim() - 2))
    return x.dim() < 2 or (x.stride(-1) == 1 and is_even)


ACT2FN = {
    "relu": torch.relu,
    "sigmoid": sigmoid,
    "logsigmoid": logsigmoid,
    "silu": swish,
    "swish": swish,
    "sqrelu": sqrelu,
    "gelu": fast_gelu_impl,
    "bias_gelu": bias_gelu_impl,
}
