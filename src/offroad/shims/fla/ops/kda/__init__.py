"""Kimi delta attention."""

from offroad.shims.fla.ops._kda import OLDER_KEYWORDS as OLDER_KEYWORDS
from offroad.shims.fla.ops._kda import (
    chunk_kda,
    fused_kda_gate,
    fused_recurrent_kda,
    naive_kda_gate,
    naive_kda_lowerbound_gate,
)
from offroad.shims.fla.ops._naive import naive_chunk_kda, naive_recurrent_kda

__all__ = [
    "chunk_kda",
    "fused_kda_gate",
    "fused_recurrent_kda",
    "naive_chunk_kda",
    "naive_kda_gate",
    "naive_kda_lowerbound_gate",
    "naive_recurrent_kda",
]
KERNELS = ["chunk_kda", "fused_kda_gate", "fused_recurrent_kda"]
