"""The decay of Kimi delta attention."""

from offroad.shims.fla.ops._kda import fused_kda_gate

__all__ = KERNELS = ["fused_kda_gate"]
