"""A form of older releases, which now only raises upstream."""

from offroad.shims.fla.ops._delta_rule import chunk_delta_rule as fused_chunk_delta_rule

__all__ = ["fused_chunk_delta_rule"]
