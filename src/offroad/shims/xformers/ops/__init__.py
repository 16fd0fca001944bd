"""xformers' ops."""

import torch
from torch import Tensor

from offroad.shims.xformers.ops import fmha, indexing, rmsnorm, swiglu_op
from offroad.shims.xformers.ops.fmha import (
    AttentionBias,
    AttentionOp,
    AttentionOpBase,
    LowerTriangularMask,
    MemoryEfficientAttentionCkOp,
    MemoryEfficientAttentionCutlassFwdFlashBwOp,
    MemoryEfficientAttentionCutlassOp,
    MemoryEfficientAttentionFlashAttentionOp,
    MemoryEfficientAttentionSplitKCkOp,
    _operators,
    memory_efficient_attention,
    memory_efficient_attention_backward,
    memory_efficient_attention_forward,
    memory_efficient_attention_forward_requires_grad,
)
from offroad.shims.xformers.ops.indexing import index_select_cat, scaled_index_add
from offroad.shims.xformers.ops.rmsnorm import RMSNorm
from offroad.shims.xformers.ops.rope_padded import rope_padded
from offroad.shims.xformers.ops.swiglu_op import (
    SwiGLU,
    SwiGLUEagerOp,
    SwiGLUFusedOp,
    SwiGLUOp,
    SwiGLUOpDispatch,
    SwiGLUPackedFusedOp,
    swiglu,
)
from offroad.shims.xformers.ops.tiled_matmul import tiled_matmul
from offroad.shims.xformers.ops.unbind import get_stack_strides, stack_or_none, unbind

__all__ = [
    "AttentionBias",
    "AttentionMask",
    "AttentionOp",
    "AttentionOpBase",
    "LowerTriangularMask",
    "MemoryEfficientAttentionCkOp",
    "MemoryEfficientAttentionCutlassFwdFlashBwOp",
    "MemoryEfficientAttentionCutlassOp",
    "MemoryEfficientAttentionFlashAttentionOp",
    "MemoryEfficientAttentionSplitKCkOp",
    "RMSNorm",
    "SwiGLU",
    "SwiGLUEagerOp",
    "SwiGLUFusedOp",
    "SwiGLUOp",
    "SwiGLUOpDispatch",
    "SwiGLUPackedFusedOp",
    "fmha",
    "get_stack_strides",
    "index_select_cat",
    "indexing",
    "masked_matmul",
    "memory_efficient_attention",
    "memory_efficient_attention_backward",
    "memory_efficient_attention_forward",
    "memory_efficient_attention_forward_requires_grad",
    "rmsnorm",
    "rope_padded",
    "scaled_index_add",
    "stack_or_none",
    "swiglu",
    "swiglu_op",
    "tiled_matmul",
    "unbind",
]
KERNELS = [name for name in __all__ if name in (*fmha.KERNELS, *indexing.KERNELS, "rope_padded")]
SUPPLIED = [name for name in __all__ if name in (*fmha.SUPPLIED, "fmha")]
OPERATORS = _operators.OPERATORS

AttentionMask = AttentionBias


def masked_matmul(a: Tensor, b: Tensor, mask: Tensor | None = None) -> Tensor:
    """A bool mask hides the scores where it is false, and any other is added."""
    scores = a @ b
    if mask is None:
        return scores
    return scores.masked_fill(~mask, -torch.inf) if mask.dtype == torch.bool else scores.add_(mask)
