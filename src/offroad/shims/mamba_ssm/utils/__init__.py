"""Upstream's root imports these, so programs reach them as attributes."""

from offroad.shims.mamba_ssm.utils import generation, hf

__all__ = ["generation", "hf"]
