"""The form that fla uses for prefill."""

from offroad.shims.fla.ops._delta_rule import OLDER_KEYWORDS as OLDER_KEYWORDS
from offroad.shims.fla.ops._delta_rule import chunk_delta_rule

__all__ = KERNELS = ["chunk_delta_rule"]
