"""The form that keeps no state."""

from offroad.shims.fla.ops._retention import parallel_retention

__all__ = ["parallel_retention"]
