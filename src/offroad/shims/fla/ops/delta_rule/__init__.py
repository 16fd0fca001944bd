"""The delta rule without a decay."""

from offroad.shims.fla.ops._delta_rule import OLDER_KEYWORDS as OLDER_KEYWORDS
from offroad.shims.fla.ops._delta_rule import chunk_delta_rule, fused_recurrent_delta_rule
from offroad.shims.fla.ops.delta_rule.fused_chunk import fused_chunk_delta_rule

__all__ = ["chunk_delta_rule", "fused_chunk_delta_rule", "fused_recurrent_delta_rule"]
KERNELS = ["chunk_delta_rule", "fused_recurrent_delta_rule"]
