"""FlashAttention's rotary kernel."""

import torch
from torch import Tensor

from offroad.ops.rotary import rotary
from offroad.shims._common import overwrite

__all__ = ["apply_rotary"]
KERNELS = __all__


def apply_rotary(
    x: Tensor,
    cos: Tensor,
    sin: Tensor,
    seqlen_offsets: Tensor | int = 0,
    cu_seqlens: Tensor | None = None,
    max_seqlen: int | None = None,
    interleaved: bool = False,
    inplace: bool = False,
    conjugate: bool = False,
) -> Tensor:
    # A tracer saves the input for backward, and callers then write over it.
    is_saved = torch.compiler.is_compiling() and torch.is_grad_enabled() and x.requires_grad
    rotated = rotary(
        x.clone() if is_saved else x, cos, sin, offsets=seqlen_offsets, cu_seqlens=cu_seqlens,
        max_seqlen=max_seqlen, interleaved=interleaved, conjugate=conjugate, _names="offsets=seqlen_offsets",
    )  # fmt: skip
    return overwrite(x, rotated) if inplace else rotated
