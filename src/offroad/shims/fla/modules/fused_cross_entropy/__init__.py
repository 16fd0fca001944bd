"""Cross entropy from logits."""

from offroad.shims.fla.modules.fused_cross_entropy.ops import *  # noqa: F403
from offroad.shims.fla.modules.fused_cross_entropy.ops import __all__ as __all__
