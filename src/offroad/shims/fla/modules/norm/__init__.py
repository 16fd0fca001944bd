"""fla's norms."""

from offroad.shims.fla.modules.norm.fused_norm_gate import FusedRMSNormGated, FusedRMSNormSwishGate
from offroad.shims.fla.modules.norm.l2norm import L2Norm
from offroad.shims.fla.modules.norm.layernorm import GroupNorm, LayerNorm, RMSNorm, RMSNormLinear

__all__ = [
    "FusedRMSNormGated",
    "FusedRMSNormSwishGate",
    "GroupNorm",
    "L2Norm",
    "LayerNorm",
    "RMSNorm",
    "RMSNormLinear",
]
