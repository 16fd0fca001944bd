"""Lightning attention, whose decay is fixed for each layer and head."""

from offroad.shims.fla.ops._retention import chunk_lightning_attn, fused_recurrent_lightning_attn

__all__ = ["chunk_lightning_attn", "fused_recurrent_lightning_attn"]
