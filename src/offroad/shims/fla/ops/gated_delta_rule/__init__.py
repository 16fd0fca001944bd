"""fla's gated delta rule. It returns states, and changes none."""

from offroad.shims.fla.ops.gated_delta_rule.chunk import chunk_gated_delta_rule, chunk_gdn
from offroad.shims.fla.ops.gated_delta_rule.fused_recurrent import (
    fused_recurrent_gated_delta_rule,
    fused_recurrent_gdn,
)

__all__ = [
    "chunk_gated_delta_rule",
    "chunk_gdn",
    "fused_recurrent_gated_delta_rule",
    "fused_recurrent_gdn",
]
KERNELS = __all__
