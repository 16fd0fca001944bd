"""Mamba-2 with fewer options, and first states that can be learnt."""

import math
from typing import Any

import torch
from torch import Tensor

from offroad.shims.mamba_ssm.modules import _mixer
from offroad.shims.mamba_ssm.modules.mamba2 import Mamba2

__all__ = ["Mamba2Simple"]


class Mamba2Simple(Mamba2):
    def __init__(
        self,
        d_model: int,
        d_state: int = 64,
        d_conv: int = 4,
        conv_init: float | None = None,
        expand: float = 2,
        headdim: int = 128,
        ngroups: int = 1,
        A_init_range: tuple[float, float] = (1, 16),
        dt_min: float = 0.001,
        dt_max: float = 0.1,
        dt_init_floor: float = 1e-4,
        dt_limit: tuple[float, float] = (0.0, math.inf),
        learnable_init_states: bool = False,
        activation: str = "swish",
        bias: bool = False,
        conv_bias: bool = True,
        chunk_size: int = 256,
        use_mem_eff_path: bool = True,
        layer_idx: int | None = None,
        device: Any = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(
            d_model, d_state, d_conv, conv_init, expand, headdim, None, ngroups, A_init_range, dt_min=dt_min,
            dt_max=dt_max, dt_init_floor=dt_init_floor, dt_limit=dt_limit, bias=bias, conv_bias=conv_bias,
            chunk_size=chunk_size, use_mem_eff_path=use_mem_eff_path, layer_idx=layer_idx, device=device, dtype=dtype,
        )  # fmt: skip
        self.learnable_init_states, self.activation = learnable_init_states, activation
        if not use_mem_eff_path:  # upstream's two paths differ here
            self.norm.group_size = None
        if learnable_init_states:
            zeros = torch.zeros(self.nheads, headdim, d_state, device=device, dtype=dtype)
            self.init_states = _mixer.undecayed(zeros)

    def forward(self, u: Tensor, seq_idx: Tensor | None = None) -> Tensor:  # type: ignore[override]
        first = self.init_states.expand(u.shape[0], -1, -1, -1) if self.learnable_init_states else None
        return self._mix(u, seq_idx, initial_states=first)
