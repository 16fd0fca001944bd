"""xformers' ops."""

from offroad.shims.xformers.ops import fmha
from offroad.shims.xformers.ops._tensors import index_select_cat, scaled_index_add, unbind
from offroad.shims.xformers.ops.fmha import (
    AttentionBias,
    AttentionOp,
    AttentionOpBase,
    LowerTriangularMask,
    MemoryEfficientAttentionCutlassFwdFlashBwOp,
    MemoryEfficientAttentionCutlassOp,
    MemoryEfficientAttentionFlashAttentionOp,
    memory_efficient_attention,
    memory_efficient_attention_forward,
)
from offroad.shims.xformers.ops.swiglu_op import SwiGLU, swiglu

__all__ = [
    "AttentionBias",
    "AttentionOp",
    "AttentionOpBase",
    "LowerTriangularMask",
    "MemoryEfficientAttentionCutlassFwdFlashBwOp",
    "MemoryEfficientAttentionCutlassOp",
    "MemoryEfficientAttentionFlashAttentionOp",
    "SwiGLU",
    "fmha",
    "index_select_cat",
    "memory_efficient_attention",
    "memory_efficient_attention_forward",
    "scaled_index_add",
    "swiglu",
    "unbind",
]
KERNELS = [*fmha.KERNELS, "index_select_cat", "scaled_index_add"]
SUPPLIED = [name for name in __all__ if name in (*fmha.SUPPLIED, "fmha")]
