"""Linear attention with a decay for each channel."""

from offroad.shims.fla.ops._gla import OLDER_KEYWORDS as OLDER_KEYWORDS
from offroad.shims.fla.ops._gla import chunk_gla, fused_recurrent_gla

__all__ = ["chunk_gla", "fused_recurrent_gla"]
KERNELS = __all__
