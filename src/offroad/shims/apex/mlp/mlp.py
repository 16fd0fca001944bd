"""apex's stack of dense layers. The activation follows every layer, the last one too."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from offroad.base.errors import InputError

__all__ = ["MLP", "MlpFunction", "mlp_function"]

_ACTIVATIONS = ("none", "relu", "sigmoid")


def mlp_function(bias: int, activation: int, *args: Tensor) -> Tensor:
    """`args` are the input, then all the weights, then all the biases."""
    if activation not in range(len(_ACTIVATIONS)):
        raise InputError(f"activation must be 0 (none), 1 (relu) or 2 (sigmoid), not {activation!r}")
    if len(args) < 2 or (bias and len(args) % 2 == 0):
        raise InputError(
            f"{len(args)} tensors are not an input, weights and {'their' if bias else 'no'} biases"
        )
    x, *parameters = args
    layers = len(parameters) // 2 if bias else len(parameters)
    for index in range(layers):
        x = F.linear(x, parameters[index], parameters[layers + index] if bias else None)
        x = x.relu() if activation == 1 else x.sigmoid() if activation == 2 else x
    return x


class MlpFunction:
    apply = staticmethod(mlp_function)


class MLP(nn.Module):
    def __init__(self, mlp_sizes: Sequence[int], bias: bool = True, activation: str = "relu") -> None:
        super().__init__()
        if activation not in _ACTIVATIONS:
            raise TypeError(f"activation must be 'none', 'relu' or 'sigmoid', not {activation!r}")
        self.mlp_sizes, self.num_layers = list(mlp_sizes), len(mlp_sizes) - 1
        self.bias, self.activation = int(bool(bias)), _ACTIVATIONS.index(activation)
        for index in range(self.num_layers):
            inputs, outputs = self.mlp_sizes[index : index + 2]
            self.register_parameter(f"weight_{index}", nn.Parameter(torch.empty(outputs, inputs)))
            if bias:
                self.register_parameter(f"bias_{index}", nn.Parameter(torch.empty(outputs)))
        self.reset_parameters()

    @property
    def weights(self) -> list[Tensor]:
        return [getattr(self, f"weight_{index}") for index in range(self.num_layers)]

    @property
    def biases(self) -> list[Tensor]:
        return [getattr(self, f"bias_{index}") for index in range(self.num_layers * self.bias)]

    def reset_parameters(self) -> None:
        for weight in self.weights:
            nn.init.xavier_normal_(weight)
        for bias in self.biases:
            nn.init.normal_(bias, std=len(bias) ** -0.5)

    def forward(self, input: Tensor) -> Tensor:
        return mlp_function(self.bias, self.activation, input, *self.weights, *self.biases)
