"""The form that fla uses for decoding."""

from offroad.shims.fla.ops._kda import OLDER_KEYWORDS as OLDER_KEYWORDS
from offroad.shims.fla.ops._kda import fused_recurrent_kda, fused_recurrent_kda_fwd

__all__ = ["fused_recurrent_kda", "fused_recurrent_kda_fwd"]
KERNELS = ["fused_recurrent_kda"]
