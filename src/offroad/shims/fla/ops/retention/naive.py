"""The plain reference."""

from offroad.shims.fla.ops._naive import naive_retention

__all__ = ["naive_retention"]
