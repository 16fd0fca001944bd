"""fla's layers. Upstream has about 50 more."""

from offroad.shims.fla.layers.gated_deltanet import GatedDeltaNet

__all__ = ["GatedDeltaNet"]
