"""fla's modules."""

from offroad.shims.fla.modules import convolution, fused_norm_gate, l2norm, layernorm, layernorm_gated
from offroad.shims.fla.modules._losses import FusedCrossEntropyLoss, FusedLinearCrossEntropyLoss
from offroad.shims.fla.modules.causal_conv1d.ops import ShortConvolution
from offroad.shims.fla.modules.fused_bitlinear import BitLinear, FusedBitLinear
from offroad.shims.fla.modules.grouplinear import GroupLinear
from offroad.shims.fla.modules.mlp import GatedMLP
from offroad.shims.fla.modules.norm import (
    FusedLayerNormGated,
    FusedLayerNormGatedLinear,
    FusedLayerNormSwishGate,
    FusedLayerNormSwishGateLinear,
    FusedRMSNormGated,
    FusedRMSNormGatedLinear,
    FusedRMSNormSwishGate,
    FusedRMSNormSwishGateLinear,
    GroupNorm,
    GroupNormLinear,
    L2Norm,
    LayerNorm,
    LayerNormLinear,
    RMSNorm,
    RMSNormLinear,
)
from offroad.shims.fla.modules.rotary.ops import RotaryEmbedding
from offroad.shims.fla.modules.token_shift import TokenShift

__all__ = [
    "BitLinear",
    "FusedBitLinear",
    "FusedCrossEntropyLoss",
    "FusedLayerNormGated",
    "FusedLayerNormGatedLinear",
    "FusedLayerNormSwishGate",
    "FusedLayerNormSwishGateLinear",
    "FusedLinearCrossEntropyLoss",
    "FusedRMSNormGated",
    "FusedRMSNormGatedLinear",
    "FusedRMSNormSwishGate",
    "FusedRMSNormSwishGateLinear",
    "GatedMLP",
    "GroupLinear",
    "GroupNorm",
    "GroupNormLinear",
    "L2Norm",
    "LayerNorm",
    "LayerNormLinear",
    "RMSNorm",
    "RMSNormLinear",
    "RotaryEmbedding",
    "ShortConvolution",
    "TokenShift",
    "convolution",
    "fused_norm_gate",
    "l2norm",
    "layernorm",
    "layernorm_gated",
]
