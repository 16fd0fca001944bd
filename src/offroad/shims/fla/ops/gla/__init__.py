"""Linear attention with a decay for each channel."""

from offroad.shims.fla.ops._gla import OLDER_KEYWORDS as OLDER_KEYWORDS
from offroad.shims.fla.ops._gla import chunk_gla, fused_recurrent_gla
from offroad.shims.fla.ops.gla.fused_chunk import fused_chunk_gla

__all__ = ["chunk_gla", "fused_chunk_gla", "fused_recurrent_gla"]
KERNELS = ["chunk_gla", "fused_recurrent_gla"]
