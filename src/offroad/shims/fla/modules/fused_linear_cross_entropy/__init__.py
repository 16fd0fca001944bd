"""Cross entropy from the inputs of the last linear layer."""

from offroad.shims.fla.modules.fused_linear_cross_entropy.ops import *  # noqa: F403
from offroad.shims.fla.modules.fused_linear_cross_entropy.ops import __all__ as __all__
