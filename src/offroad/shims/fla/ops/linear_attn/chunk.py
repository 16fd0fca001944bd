"""The form that fla uses for prefill."""

from offroad.shims.fla.ops._linear_attn import chunk_linear_attn

__all__ = ["chunk_linear_attn"]
