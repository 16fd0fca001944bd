"""fla's activations."""

import torch
from torch import Tensor, nn

from offroad.shims.flash_attn.ops.activations import bias_gelu_impl, fast_gelu_impl, sqrelu_fwd, swiglu

__all__ = ["ACT2FN", "fast_gelu_impl", "logsigmoid", "sigmoid", "sqrelu", "swiglu", "swiglu_linear", "swish"]
KERNELS = ["logsigmoid", "sigmoid", "swiglu", "swiglu_linear", "swish"]

sqrelu = sqrelu_fwd


def sigmoid(x: Tensor) -> Tensor:
    return x.sigmoid()


def swish(x: Tensor) -> Tensor:
    return nn.functional.silu(x)


def logsigmoid(x: Tensor, temperature: float = 1.0) -> Tensor:
    return nn.functional.logsigmoid(x) / temperature


def swiglu_linear(x: Tensor, y: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return nn.functional.linear(swiglu(x, y), weight, bias)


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
