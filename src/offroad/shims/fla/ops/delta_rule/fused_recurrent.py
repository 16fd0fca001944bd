"""The form that fla uses for decoding."""

from offroad.shims.fla.ops._delta_rule import OLDER_KEYWORDS as OLDER_KEYWORDS
from offroad.shims.fla.ops._delta_rule import fused_recurrent_delta_rule

__all__ = KERNELS = ["fused_recurrent_delta_rule"]
