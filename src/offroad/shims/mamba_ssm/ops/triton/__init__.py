"""Upstream's root imports these, so programs reach them as attributes."""

from offroad.shims.mamba_ssm.ops.triton import (
    k_activations,
    layer_norm,
    layernorm_gated,
    selective_state_update,
    ssd_chunk_scan,
    ssd_chunk_state,
    ssd_combined,
    ssd_state_passing,
)

__all__ = [
    "k_activations",
    "layer_norm",
    "layernorm_gated",
    "selective_state_update",
    "ssd_chunk_scan",
    "ssd_chunk_state",
    "ssd_combined",
    "ssd_state_passing",
]
