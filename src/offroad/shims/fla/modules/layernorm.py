"""Where `fla.modules.norm.layernorm` was before fla 0.6."""

from offroad.shims.fla.modules.norm.layernorm import KERNELS as KERNELS
from offroad.shims.fla.modules.norm.layernorm import (
    GroupNorm,
    LayerNorm,
    RMSNorm,
    RMSNormLinear,
    group_norm,
    layer_norm,
    rms_norm,
    rms_norm_linear,
)

__all__ = [
    "GroupNorm",
    "LayerNorm",
    "RMSNorm",
    "RMSNormLinear",
    "group_norm",
    "layer_norm",
    "rms_norm",
    "rms_norm_linear",
]
