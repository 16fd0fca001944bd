"""The form that keeps no state."""

from offroad.shims.fla.ops._gla import OLDER_KEYWORDS as OLDER_KEYWORDS
from offroad.shims.fla.ops._gla import parallel_simple_gla

__all__ = KERNELS = ["parallel_simple_gla"]
