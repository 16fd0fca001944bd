"""xformers' attention and its masks."""

from typing import Any

from torch import Tensor

from offroad.shims.xformers.ops.fmha import (
    attn_bias,
    ck,
    ck_splitk,
    common,
    cutlass,
    cutlass_blackwell,
    dispatch,
    flash,
    flash3,
    triton_splitk,
)
from offroad.shims.xformers.ops.fmha._attention import (
    memory_efficient_attention,
    memory_efficient_attention_backward,
    memory_efficient_attention_partial,
    merge_attentions,
)
from offroad.shims.xformers.ops.fmha.attn_bias import (
    VARLEN_BIASES,
    AttentionBias,
    BlockDiagonalMask,
    LowerTriangularMask,
)
from offroad.shims.xformers.ops.fmha.common import (
    AttentionBwOpBase,
    AttentionFwOpBase,
    AttentionOp,
    AttentionOpBase,
    Context,
    Gradients,
    Inputs,
    bmk2bmhk,
)
from offroad.shims.xformers.ops.fmha.dispatch import _get_use_fa3, _set_use_fa3

__all__ = [
    "ALL_BW_OPS",
    "ALL_FW_OPS",
    "VARLEN_BIASES",
    "AttentionBias",
    "AttentionBwOpBase",
    "AttentionFwOpBase",
    "AttentionOp",
    "AttentionOpBase",
    "BlockDiagonalMask",
    "Context",
    "Gradients",
    "Inputs",
    "LowerTriangularMask",
    "MemoryEfficientAttentionCkOp",
    "MemoryEfficientAttentionCutlassBlackwellOp",
    "MemoryEfficientAttentionCutlassFwdFlashBwOp",
    "MemoryEfficientAttentionCutlassOp",
    "MemoryEfficientAttentionFlashAttentionOp",
    "MemoryEfficientAttentionSplitKCkOp",
    "_get_use_fa3",
    "_memory_efficient_attention_forward_requires_grad",
    "_set_use_fa3",
    "attn_bias",
    "bmk2bmhk",
    "ck",
    "ck_splitk",
    "common",
    "cutlass",
    "cutlass_blackwell",
    "dispatch",
    "flash",
    "flash3",
    "memory_efficient_attention",
    "memory_efficient_attention_backward",
    "memory_efficient_attention_forward",
    "memory_efficient_attention_forward_requires_grad",
    "memory_efficient_attention_partial",
    "merge_attentions",
    "triton_splitk",
]
KERNELS = [name for name in __all__ if name.startswith(("memory_efficient_attention", "merge"))]
SUPPLIED = __all__  # since 0.0.35 they come from another package, and are left out without it

memory_efficient_attention_forward = memory_efficient_attention
memory_efficient_attention_forward_requires_grad = memory_efficient_attention_partial


def _memory_efficient_attention_forward_requires_grad(inp: Inputs, op: Any) -> tuple[Tensor, Context | None]:
    return AttentionFwOpBase.apply(inp, needs_gradient=True)


MemoryEfficientAttentionCutlassOp = (cutlass.FwOp, cutlass.BwOp)
MemoryEfficientAttentionCutlassBlackwellOp = (cutlass_blackwell.FwOp, cutlass_blackwell.BwOp)
MemoryEfficientAttentionCutlassFwdFlashBwOp = (cutlass.FwOp, flash.BwOp)
MemoryEfficientAttentionFlashAttentionOp = (flash.FwOp, flash.BwOp)
MemoryEfficientAttentionCkOp = (ck.FwOp, ck.BwOp)
MemoryEfficientAttentionSplitKCkOp = (ck_splitk.FwOp, ck.BwOp)
ALL_FW_OPS = [cutlass.FwOp, cutlass_blackwell.FwOp, flash.FwOp, flash3.FwOp, triton_splitk.FwOp]
ALL_BW_OPS = [cutlass.BwOp, cutlass_blackwell.BwOp, flash.BwOp, flash3.BwOp]
