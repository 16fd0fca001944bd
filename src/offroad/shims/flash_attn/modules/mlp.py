"""FlashAttention's feed-forward layers."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from offroad.shims._common import single_process_only
from offroad.shims.flash_attn.ops.activations import swiglu
from offroad.shims.flash_attn.ops.fused_dense import FusedMLP, ParallelFusedMLP

__all__ = ["FusedMLP", "GatedMlp", "Mlp", "ParallelFusedMLP", "ParallelGatedMlp", "ParallelMLP"]

ParallelMLP = single_process_only("ParallelMLP")
ParallelGatedMlp = single_process_only("ParallelGatedMlp")


class Mlp(nn.Module):
    def __init__(
        self,
        in_features: int,
        hidden_features: int | None = None,
        out_features: int | None = None,
        activation: Callable[[Tensor], Tensor] = nn.functional.gelu,
        bias1: bool = True,
        bias2: bool = True,
        return_residual: bool = False,
        device: Any = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        hidden = 4 * in_features if hidden_features is None else hidden_features
        self.return_residual = return_residual
        self.fc1 = nn.Linear(in_features, hidden, bias1, device, dtype)
        self.activation = activation
        self.fc2 = nn.Linear(hidden, out_features or in_features, bias2, device, dtype)

    def forward(self, x: Tensor) -> Any:
        y = self.fc2(self.activation(self.fc1(x)))
        return (y, x) if self.return_residual else y


class GatedMlp(nn.Module):
    """The second half of `fc1` is the gate."""

    def __init__(
        self,
        in_features: int,
        hidden_features: int | None = None,
        out_features: int | None = None,
        activation: Callable[[Tensor], Tensor] = nn.functional.sigmoid,
        bias1: bool = True,
        bias2: bool = True,
        multiple_of: int = 128,
        return_residual: bool = False,
        device: Any = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        hidden = 8 * in_features // 3 if hidden_features is None else hidden_features
        hidden += -hidden % multiple_of
        self.return_residual = return_residual
        self.fc1 = nn.Linear(in_features, 2 * hidden, bias1, device, dtype)
        self.activation = activation
        self.fc2 = nn.Linear(hidden, out_features or in_features, bias2, device, dtype)

    def forward(self, x: Tensor) -> Any:
        value, gate = self.fc1(x).chunk(2, -1)
        y = swiglu(gate, value) if self.activation is nn.functional.silu else value * self.activation(gate)
        return (self.fc2(y), x) if self.return_residual else self.fc2(y)
