"""Where `fla.modules.causal_conv1d` was before fla 0.6."""

from offroad.shims.fla.modules.causal_conv1d.ops import KERNELS as KERNELS
from offroad.shims.fla.modules.causal_conv1d.ops import ShortConvolution, causal_conv1d, causal_conv1d_update

__all__ = ["ShortConvolution", "causal_conv1d", "causal_conv1d_update"]
