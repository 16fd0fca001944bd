"""fla's short convolution."""

from offroad.shims.fla.modules.causal_conv1d.ops import *  # noqa: F403
from offroad.shims.fla.modules.causal_conv1d.ops import KERNELS as KERNELS
from offroad.shims.fla.modules.causal_conv1d.ops import __all__ as __all__
