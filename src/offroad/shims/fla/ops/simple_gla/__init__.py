"""Linear attention with a decay for each head."""

from offroad.shims.fla.ops._gla import OLDER_KEYWORDS as OLDER_KEYWORDS
from offroad.shims.fla.ops._gla import (
    chunk_simple_gla,
    fused_chunk_simple_gla,
    fused_recurrent_simple_gla,
    parallel_simple_gla,
)
from offroad.shims.fla.ops.simple_gla import chunk, fused_chunk, fused_recurrent, parallel

__all__ = [
    "chunk",
    "chunk_simple_gla",
    "fused_chunk",
    "fused_chunk_simple_gla",
    "fused_recurrent",
    "fused_recurrent_simple_gla",
    "parallel",
    "parallel_simple_gla",
]
KERNELS = ["chunk_simple_gla", "fused_chunk_simple_gla", "fused_recurrent_simple_gla", "parallel_simple_gla"]
