"""A form of older releases, which now only raises upstream."""

from offroad.shims.fla.ops._gla import chunk_gla as fused_chunk_gla

__all__ = ["fused_chunk_gla"]
