"""NVIDIA's apex: its norms and dense layers."""

from offroad.shims.apex import normalization

__all__ = ["normalization"]
