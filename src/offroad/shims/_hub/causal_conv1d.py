"""kernels-community/causal-conv1d."""

from offroad.shims.causal_conv1d import causal_conv1d_interface, causal_conv1d_varlen, cpp_functions
from offroad.shims.causal_conv1d.causal_conv1d_interface import causal_conv1d_fn, causal_conv1d_update
from offroad.shims.causal_conv1d.causal_conv1d_varlen import causal_conv1d_varlen_states

__all__ = [
    "causal_conv1d_fn",
    "causal_conv1d_interface",
    "causal_conv1d_update",
    "causal_conv1d_varlen",
    "causal_conv1d_varlen_states",
    "cpp_functions",
]
