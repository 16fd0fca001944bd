"""SGLang's norms, gated activations and rotary embedding, which are FlashInfer's."""

import torch
from torch import Tensor

from offroad.shims.flashinfer.activation import gelu_and_mul, gelu_tanh_and_mul, silu_and_mul
from offroad.shims.flashinfer.norm import fused_add_rmsnorm, gemma_fused_add_rmsnorm, gemma_rmsnorm, rmsnorm
from offroad.shims.flashinfer.rope import apply_rope_with_cos_sin_cache_inplace
from offroad.shims.sgl_kernel._indices import within

__all__ = [
    "fused_add_rmsnorm",
    "gelu_and_mul",
    "gelu_tanh_and_mul",
    "gemma_fused_add_rmsnorm",
    "gemma_rmsnorm",
    "rmsnorm",
    "rotary_embedding",
    "silu_and_mul",
]


def rotary_embedding(
    positions: Tensor,
    query: Tensor,
    key: Tensor | None,
    head_size: int,
    cos_sin_cache: Tensor,
    is_neox: bool = True,
) -> None:
    """In place. Unlike FlashInfer's, it takes a table in half precision, and does without a key."""
    key = query[:, :0] if key is None else key
    if cos_sin_cache.dtype in (
        torch.float16,
        torch.bfloat16,
    ):  # the table is long, so only these rows are widened
        cos_sin_cache = cos_sin_cache[within("positions", positions, len(cos_sin_cache))].float()
        positions = torch.arange(len(positions), device=positions.device)
    apply_rope_with_cos_sin_cache_inplace(positions, query, key, head_size, cos_sin_cache, is_neox)
