"""The form that fla uses for prefill."""

from offroad.shims.fla.ops._retention import chunk_lightning_attn

__all__ = ["chunk_lightning_attn"]
