"""The form that fla uses for decoding."""

from offroad.shims.fla.ops._retention import fused_recurrent_retention

__all__ = ["fused_recurrent_retention"]
