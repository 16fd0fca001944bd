"""fla's rotary embedding."""

from offroad.shims.fla.modules.rotary.ops import KERNELS as KERNELS
from offroad.shims.fla.modules.rotary.ops import RotaryEmbedding, rotary_embedding

__all__ = ["RotaryEmbedding", "rotary_embedding"]
