"""The form that fla uses for prefill."""

from offroad.shims.fla.ops._retention import chunk_retention

__all__ = ["chunk_retention"]
