"""The compiled module of apex's stack of dense layers."""

from collections.abc import Sequence

from torch import Tensor

from offroad.ops._modes import plain_torch
from offroad.shims._extension import training_only
from offroad.shims.apex.mlp import mlp_function

__all__ = ["backward", "forward"]

backward = training_only("mlp_cuda.backward")


def forward(use_bias: int, activation: int, inputs: Sequence[Tensor]) -> list[Tensor]:
    """The second result is scratch space, which only the backward pass reads."""
    with plain_torch(inputs[0].device.type):
        out = mlp_function(use_bias, activation, *inputs)
    return [out, out.new_empty(0)]
