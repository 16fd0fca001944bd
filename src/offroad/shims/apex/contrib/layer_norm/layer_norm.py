"""apex's layer norm for the usual hidden sizes. This one takes any."""

import torch
from torch import Tensor, nn

from offroad.shims.apex._autocast import lowered
from offroad.shims.apex._norm import normed

__all__ = ["FastLayerNorm", "FastLayerNormFN"]


class FastLayerNormFN:
    @staticmethod
    def apply(
        x: Tensor, gamma: Tensor, beta: Tensor, epsilon: float, memory_efficient: bool = False
    ) -> Tensor:
        return normed("layer", x, gamma.shape, gamma, beta, epsilon, mixed=True)


class FastLayerNorm(nn.Module):
    def __init__(self, hidden_size: int, eps: float = 1e-5, memory_efficient: bool = False) -> None:
        super().__init__()
        self.epsilon, self.memory_efficient = eps, memory_efficient
        self.weight, self.bias = nn.Parameter(torch.ones(hidden_size)), nn.Parameter(torch.zeros(hidden_size))

    def reset_parameters(self) -> None:
        nn.init.ones_(self.weight)
        nn.init.zeros_(self.bias)

    def forward(self, x: Tensor) -> Tensor:
        x, weight, bias = lowered(x, self.weight, self.bias)
        return FastLayerNormFN.apply(x, weight, bias, self.epsilon)
