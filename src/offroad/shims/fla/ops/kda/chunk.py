"""The form that fla uses for prefill."""

from offroad.shims.fla.ops._kda import OLDER_KEYWORDS as OLDER_KEYWORDS
from offroad.shims.fla.ops._kda import chunk_kda

__all__ = KERNELS = ["chunk_kda"]
