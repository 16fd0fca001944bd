"""fla's layers. Upstream has many more."""

from offroad.shims.fla.layers.delta_net import DeltaNet
from offroad.shims.fla.layers.gated_deltanet import GatedDeltaNet
from offroad.shims.fla.layers.gla import GatedLinearAttention
from offroad.shims.fla.layers.kda import KimiDeltaAttention

__all__ = ["DeltaNet", "GatedDeltaNet", "GatedLinearAttention", "KimiDeltaAttention"]
