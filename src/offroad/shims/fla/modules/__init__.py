"""fla's modules."""

from offroad.shims.fla.modules import convolution, fused_norm_gate, l2norm, layernorm, layernorm_gated
from offroad.shims.fla.modules._losses import FusedCrossEntropyLoss, FusedLinearCrossEntropyLoss
from offroad.shims.fla.modules.causal_conv1d import ShortConvolution
from offroad.shims.fla.modules.mlp import GatedMLP
from offroad.shims.fla.modules.norm import (
    FusedRMSNormGated,
    FusedRMSNormSwishGate,
    GroupNorm,
    L2Norm,
    LayerNorm,
    RMSNorm,
    RMSNormLinear,
)
from offroad.shims.fla.modules.rotary import RotaryEmbedding

__all__ = [
    "FusedCrossEntropyLoss",
    "FusedLinearCrossEntropyLoss",
    "FusedRMSNormGated",
    "FusedRMSNormSwishGate",
    "GatedMLP",
    "GroupNorm",
    "L2Norm",
    "LayerNorm",
    "RMSNorm",
    "RMSNormLinear",
    "RotaryEmbedding",
    "ShortConvolution",
    "convolution",
    "fused_norm_gate",
    "l2norm",
    "layernorm",
    "layernorm_gated",
]
