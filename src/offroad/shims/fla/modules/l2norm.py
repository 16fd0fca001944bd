"""Where `fla.modules.norm.l2norm` was before fla 0.6."""

from offroad.shims.fla.modules.norm.l2norm import *  # noqa: F403
from offroad.shims.fla.modules.norm.l2norm import KERNELS as KERNELS
from offroad.shims.fla.modules.norm.l2norm import __all__ as __all__
