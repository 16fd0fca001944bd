"""fla's rotary embedding."""

from offroad.shims.fla.modules.rotary.ops import *  # noqa: F403
from offroad.shims.fla.modules.rotary.ops import KERNELS as KERNELS
from offroad.shims.fla.modules.rotary.ops import __all__ as __all__
