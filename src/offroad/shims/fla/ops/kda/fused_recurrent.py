"""The form that fla uses for decoding."""

from offroad.shims.fla.ops._kda import OLDER_KEYWORDS as OLDER_KEYWORDS
from offroad.shims.fla.ops._kda import fused_recurrent_kda

__all__ = KERNELS = ["fused_recurrent_kda"]
