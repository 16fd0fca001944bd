"""The form that fla uses for decoding."""

from offroad.shims.fla.ops._linear_attn import fused_recurrent_linear_attn

__all__ = ["fused_recurrent_linear_attn"]
