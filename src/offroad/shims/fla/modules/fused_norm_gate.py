"""Where `fla.modules.norm.fused_norm_gate` was before fla 0.6."""

from offroad.shims.fla.modules.norm.fused_norm_gate import *  # noqa: F403
from offroad.shims.fla.modules.norm.fused_norm_gate import KERNELS as KERNELS
from offroad.shims.fla.modules.norm.fused_norm_gate import __all__ as __all__
