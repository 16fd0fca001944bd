"""The form that fla uses for decoding."""

from offroad.shims.fla.ops._retention import fused_recurrent_lightning_attn

__all__ = ["fused_recurrent_lightning_attn"]
