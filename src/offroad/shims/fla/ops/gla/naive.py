"""The plain reference."""

from offroad.shims.fla.ops._naive import naive_recurrent_gla

__all__ = ["naive_recurrent_gla"]
