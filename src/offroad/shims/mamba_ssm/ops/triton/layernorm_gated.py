"""mamba-ssm's grouped, gated norm. Unlike fla's copy, its layers norm before the gate by default."""

from typing import Any

import torch

from offroad.shims._gated_norm import LayerNormGated as LayerNorm
from offroad.shims._gated_norm import RMSNormGated
from offroad.shims._plain_norms import gated_rms_norm_ref as rms_norm_ref
from offroad.shims.fla.modules.norm.layernorm_gated import LayerNormFn, layernorm_fn, rmsnorm_fn

__all__ = ["LayerNorm", "LayerNormFn", "RMSNorm", "layernorm_fn", "rms_norm_ref", "rmsnorm_fn"]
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
