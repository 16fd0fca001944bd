"""fla's activations."""

from offroad.shims.fla.modules.activations.ops import (
    ACT2FN,
    fast_gelu_impl,
    logsigmoid,
    sigmoid,
    sqrelu,
    swiglu,
    swiglu_linear,
    swish,
)
from offroad.shims.fla.modules.activations.ops import KERNELS as KERNELS

__all__ = ["ACT2FN", "fast_gelu_impl", "logsigmoid", "sigmoid", "sqrelu", "swiglu", "swiglu_linear", "swish"]
