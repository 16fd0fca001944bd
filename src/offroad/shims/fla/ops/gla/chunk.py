"""The form that fla uses for prefill."""

from offroad.shims.fla.ops._gla import OLDER_KEYWORDS as OLDER_KEYWORDS
from offroad.shims.fla.ops._gla import chunk_gla

__all__ = KERNELS = ["chunk_gla"]
