"""Where `fla.modules.norm.l2norm` was before fla 0.6."""

from offroad.shims.fla.modules.norm.l2norm import L2Norm, l2_norm, l2norm

__all__ = ["L2Norm", "l2_norm", "l2norm"]
KERNELS = ["l2_norm", "l2norm"]
