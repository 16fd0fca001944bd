"""Linear attention with a decay for each head."""

from offroad.shims.fla.ops._gla import OLDER_KEYWORDS as OLDER_KEYWORDS
from offroad.shims.fla.ops._gla import chunk_simple_gla, fused_chunk_simple_gla, fused_recurrent_simple_gla

__all__ = ["chunk_simple_gla", "fused_chunk_simple_gla", "fused_recurrent_simple_gla"]
KERNELS = __all__
