"""Another of fla's forms for prefill."""

from offroad.shims.fla.ops._gla import OLDER_KEYWORDS as OLDER_KEYWORDS
from offroad.shims.fla.ops._gla import fused_chunk_simple_gla

__all__ = KERNELS = ["fused_chunk_simple_gla"]
