"""fla's norms."""

from offroad.shims.fla.modules.norm.fused_norm_gate import FusedRMSNormGated, FusedRMSNormSwishGate
from offroad.shims.fla.modules.norm.l2norm import L2Norm

__all__ = ["FusedRMSNormGated", "FusedRMSNormSwishGate", "L2Norm"]
