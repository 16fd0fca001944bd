"""The compiled module of apex's dense layers."""

import torch.nn.functional as F
from torch import Tensor

from offroad.ops._modes import plain_torch
from offroad.shims._extension import training_only

KERNELS = ["linear_bias_forward", "linear_gelu_linear_forward"]
__all__ = [*KERNELS, "linear_bias_backward", "linear_gelu_linear_backward"]  # noqa: PLE0604

linear_bias_backward = training_only("linear_bias_backward")
linear_gelu_linear_backward = training_only("linear_gelu_linear_backward")


def linear_bias_forward(input: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    with plain_torch(input.device.type):
        return F.linear(input, weight, bias)


def linear_gelu_linear_forward(
    input: Tensor, weight1: Tensor, bias1: Tensor, weight2: Tensor, bias2: Tensor
) -> list[Tensor]:
    before = linear_bias_forward(input, weight1, bias1)
    hidden = F.gelu(before, approximate="tanh")
    return [hidden, linear_bias_forward(hidden, weight2, bias2), before]
