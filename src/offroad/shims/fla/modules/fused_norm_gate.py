"""Where `fla.modules.norm.fused_norm_gate` was before fla 0.6."""

from offroad.shims.fla.modules.norm.fused_norm_gate import (
    FusedRMSNormGated,
    FusedRMSNormSwishGate,
    layer_norm_gated,
    rms_norm_gated,
)

__all__ = ["FusedRMSNormGated", "FusedRMSNormSwishGate", "layer_norm_gated", "rms_norm_gated"]
KERNELS = ["layer_norm_gated", "rms_norm_gated"]
