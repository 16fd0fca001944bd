"""Another of fla's forms for prefill."""

from offroad.shims.fla.ops._linear_attn import fused_chunk_linear_attn

__all__ = ["fused_chunk_linear_attn"]
