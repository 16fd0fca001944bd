"""Where `fla.modules.norm.layernorm` was before fla 0.6."""

from offroad.shims.fla.modules.norm.layernorm import *  # noqa: F403
from offroad.shims.fla.modules.norm.layernorm import KERNELS as KERNELS
from offroad.shims.fla.modules.norm.layernorm import __all__ as __all__
