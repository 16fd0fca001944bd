"""FlashAttention 4. It has no metadata here, so transformers does not choose it."""

from offroad.shims.flash_attn.cute.interface import flash_attn_func, flash_attn_varlen_func

__all__ = ["flash_attn_func", "flash_attn_varlen_func"]
