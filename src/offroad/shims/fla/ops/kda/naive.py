"""The plain reference."""

from offroad.shims.fla.ops._naive import naive_chunk_kda, naive_recurrent_kda

__all__ = ["naive_chunk_kda", "naive_recurrent_kda"]
