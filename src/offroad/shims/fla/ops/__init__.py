"""fla's ops."""

from offroad.shims.fla.ops import gated_delta_rule
from offroad.shims.fla.ops.delta_rule import chunk_delta_rule, fused_recurrent_delta_rule
from offroad.shims.fla.ops.gated_delta_rule import (
    chunk_gated_delta_rule,
    chunk_gdn,
    fused_recurrent_gated_delta_rule,
    fused_recurrent_gdn,
)
from offroad.shims.fla.ops.gla import chunk_gla, fused_recurrent_gla
from offroad.shims.fla.ops.kda import chunk_kda, fused_recurrent_kda
from offroad.shims.fla.ops.simple_gla import (
    chunk_simple_gla,
    fused_chunk_simple_gla,
    fused_recurrent_simple_gla,
)

__all__ = [
    "chunk_delta_rule",
    "chunk_gated_delta_rule",
    "chunk_gdn",
    "chunk_gla",
    "chunk_kda",
    "chunk_simple_gla",
    "fused_chunk_simple_gla",
    "fused_recurrent_delta_rule",
    "fused_recurrent_gated_delta_rule",
    "fused_recurrent_gdn",
    "fused_recurrent_gla",
    "fused_recurrent_kda",
    "fused_recurrent_simple_gla",
    "gated_delta_rule",
]
