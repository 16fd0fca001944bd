"""xformers' attention and its masks."""

import torch

from offroad.shims.xformers.ops.fmha import attn_bias
from offroad.shims.xformers.ops.fmha._attention import memory_efficient_attention
from offroad.shims.xformers.ops.fmha.attn_bias import AttentionBias, BlockDiagonalMask, LowerTriangularMask

__all__ = [
    "AttentionBias",
    "AttentionOp",
    "AttentionOpBase",
    "BlockDiagonalMask",
    "LowerTriangularMask",
    "MemoryEfficientAttentionCutlassFwdFlashBwOp",
    "MemoryEfficientAttentionCutlassOp",
    "MemoryEfficientAttentionFlashAttentionOp",
    "attn_bias",
    "memory_efficient_attention",
    "memory_efficient_attention_forward",
]
KERNELS = ["memory_efficient_attention", "memory_efficient_attention_forward"]
SUPPLIED = __all__  # since 0.0.35 they come from another package, and are left out without it

memory_efficient_attention_forward = memory_efficient_attention


class AttentionOpBase:
    """A choice of kernel. offroad has one, which takes every input."""

    NAME = "offroad"
    SUPPORTED_DTYPES = (torch.float32, torch.bfloat16, torch.float16)

    @classmethod
    def supports(cls, inputs: object) -> bool:
        return True


AttentionOp = tuple[type[AttentionOpBase] | None, type[AttentionOpBase] | None]
MemoryEfficientAttentionCutlassOp = (AttentionOpBase, AttentionOpBase)
MemoryEfficientAttentionCutlassFwdFlashBwOp = MemoryEfficientAttentionFlashAttentionOp = (
    MemoryEfficientAttentionCutlassOp
)
