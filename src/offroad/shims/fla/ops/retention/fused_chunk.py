"""Another of fla's forms for prefill."""

from offroad.shims.fla.ops._retention import fused_chunk_retention

__all__ = ["fused_chunk_retention"]
