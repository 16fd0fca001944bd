"""The decay of Kimi delta attention."""

from offroad.shims.fla.ops._kda import fused_kda_gate, naive_kda_gate, naive_kda_lowerbound_gate
from offroad.shims.fla.ops._kda import fused_kda_gate as kda_gate_fwd

__all__ = ["fused_kda_gate", "kda_gate_fwd", "naive_kda_gate", "naive_kda_lowerbound_gate"]
KERNELS = ["fused_kda_gate"]
