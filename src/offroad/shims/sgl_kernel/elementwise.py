"""SGLang's norms, gated activations and rotary embedding, which are FlashInfer's."""

from offroad.shims.flashinfer.activation import gelu_and_mul, gelu_tanh_and_mul, silu_and_mul
from offroad.shims.flashinfer.norm import fused_add_rmsnorm, gemma_fused_add_rmsnorm, gemma_rmsnorm, rmsnorm
from offroad.shims.flashinfer.rope import apply_rope_with_cos_sin_cache_inplace as rotary_embedding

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
