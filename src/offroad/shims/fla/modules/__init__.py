"""fla's modules."""

from offroad.shims.fla.modules import fused_norm_gate, l2norm, layernorm_gated
from offroad.shims.fla.modules.norm import FusedRMSNormGated, FusedRMSNormSwishGate, L2Norm

__all__ = [
    "FusedRMSNormGated",
    "FusedRMSNormSwishGate",
    "L2Norm",
    "fused_norm_gate",
    "l2norm",
    "layernorm_gated",
]
