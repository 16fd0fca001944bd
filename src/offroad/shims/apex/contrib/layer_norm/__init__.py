"""apex's layer norm for the usual hidden sizes."""

from offroad.shims.apex.contrib.layer_norm import layer_norm
from offroad.shims.apex.contrib.layer_norm.layer_norm import FastLayerNorm

__all__ = ["FastLayerNorm", "layer_norm"]
