"""mamba-ssm's grouped, gated norm. Unlike fla's copy, its layers norm before the gate by default."""

from typing import Any

import torch
from torch import Tensor, nn

from offroad.shims._gated_norm import RMSNormGated
from offroad.shims.fla.modules.norm.layernorm_gated import LayerNormFn, layernorm_fn, rmsnorm_fn

__all__ = ["LayerNorm", "LayerNormFn", "RMSNorm", "layernorm_fn", "rmsnorm_fn"]
KERNELS = ["LayerNormFn.apply", "layernorm_fn", "rmsnorm_fn"]


class RMSNorm(RMSNormGated):
    def __init__(
        self,
        hidden_size: int,
        eps: float = 1e-5,
        group_size: int | None = None,
        norm_before_gate: bool = True,
        device: Any = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(hidden_size, eps, group_size, norm_before_gate, device, dtype)


class LayerNorm(nn.Module):
    def __init__(
        self,
        hidden_size: int,
        eps: float = 1e-5,
        group_size: int | None = None,
        norm_before_gate: bool = True,
        device: Any = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        self.eps, self.group_size, self.norm_before_gate = eps, group_size, norm_before_gate
        self.weight = nn.Parameter(torch.ones(hidden_size, device=device, dtype=dtype))
        self.bias = nn.Parameter(torch.zeros(hidden_size, device=device, dtype=dtype))

    def reset_parameters(self) -> None:
        nn.init.ones_(self.weight)
        nn.init.zeros_(self.bias)

    def forward(self, x: Tensor, z: Tensor | None = None) -> Tensor:
        return layernorm_fn(x, self.weight, self.bias, z, self.eps, self.group_size, self.norm_before_gate)
