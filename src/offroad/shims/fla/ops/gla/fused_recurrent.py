"""The form that fla uses for decoding."""

from offroad.shims.fla.ops._gla import OLDER_KEYWORDS as OLDER_KEYWORDS
from offroad.shims.fla.ops._gla import fused_recurrent_gla

__all__ = KERNELS = ["fused_recurrent_gla"]
