"""Where `fla.modules.causal_conv1d` was in fla 0.5."""

from offroad.shims.fla.modules.causal_conv1d.ops import *  # noqa: F403
from offroad.shims.fla.modules.causal_conv1d.ops import __all__ as __all__
