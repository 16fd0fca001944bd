"""Upstream's root imports these, so programs reach them as attributes."""

from offroad.shims.mamba_ssm.ops.triton import (
    layer_norm,
    layernorm_gated,
    selective_state_update,
    ssd_combined,
)

__all__ = ["layer_norm", "layernorm_gated", "selective_state_update", "ssd_combined"]
