"""Where `fla.modules.norm.layernorm_gated` was before fla 0.6."""

from offroad.shims.fla.modules.norm.layernorm_gated import *  # noqa: F403
from offroad.shims.fla.modules.norm.layernorm_gated import KERNELS as KERNELS
from offroad.shims.fla.modules.norm.layernorm_gated import __all__ as __all__
