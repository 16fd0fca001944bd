"""fla's activations."""

from offroad.shims.fla.modules.activations.ops import *  # noqa: F403
from offroad.shims.fla.modules.activations.ops import KERNELS as KERNELS
from offroad.shims.fla.modules.activations.ops import __all__ as __all__
