"""causal-conv1d."""

from offroad.shims._common import version_getter
from offroad.shims.causal_conv1d import causal_conv1d_interface
from offroad.shims.causal_conv1d.causal_conv1d_interface import causal_conv1d_fn, causal_conv1d_update

__all__ = ["__version__", "causal_conv1d_fn", "causal_conv1d_interface", "causal_conv1d_update"]
KERNELS = causal_conv1d_interface.KERNELS

__getattr__ = version_getter("causal-conv1d")
