"""The plain reference."""

from offroad.shims.fla.ops._naive import naive_chunk_linear_attn, naive_recurrent_linear_attn

__all__ = ["naive_chunk_linear_attn", "naive_recurrent_linear_attn"]
