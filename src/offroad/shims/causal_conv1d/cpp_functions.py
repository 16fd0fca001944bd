"""causal-conv1d's thin layer over its compiled module. Copies of mamba-ssm's wrappers call it, by position."""

from offroad.shims.causal_conv1d_cuda import causal_conv1d_bwd as causal_conv1d_bwd_function
from offroad.shims.causal_conv1d_cuda import causal_conv1d_fwd as causal_conv1d_fwd_function
from offroad.shims.causal_conv1d_cuda import causal_conv1d_update as causal_conv1d_update_function

__all__ = ["causal_conv1d_bwd_function", "causal_conv1d_fwd_function", "causal_conv1d_update_function"]
