"""fla's gated delta rule. It returns states, and changes none."""

from offroad.shims.fla.ops.gated_delta_rule.chunk import chunk_gated_delta_rule, chunk_gdn
from offroad.shims.fla.ops.gated_delta_rule.fused_recurrent import (
    fused_recurrent_gated_delta_rule,
    fused_recurrent_gdn,
)
from offroad.shims.fla.ops.gated_delta_rule.gate import fused_gdn_gate, naive_gdn_gate
from offroad.shims.fla.ops.gated_delta_rule.naive import (
    naive_chunk_gated_delta_rule,
    naive_recurrent_gated_delta_rule,
)

__all__ = [
    "chunk_gated_delta_rule",
    "chunk_gdn",
    "fused_gdn_gate",
    "fused_recurrent_gated_delta_rule",
    "fused_recurrent_gdn",
    "naive_chunk_gated_delta_rule",
    "naive_gdn_gate",
    "naive_recurrent_gated_delta_rule",
]
KERNELS = ["chunk_gated_delta_rule", "chunk_gdn", "fused_recurrent_gated_delta_rule", "fused_recurrent_gdn"]
