"""Kimi delta attention."""

from offroad.shims.fla.ops._kda import OLDER_KEYWORDS as OLDER_KEYWORDS
from offroad.shims.fla.ops._kda import chunk_kda, fused_kda_gate, fused_recurrent_kda

__all__ = ["chunk_kda", "fused_kda_gate", "fused_recurrent_kda"]
KERNELS = __all__
