"""Upstream's root imports these, so programs reach them as attributes."""

from offroad.shims.mamba_ssm.modules import block, mamba2, mamba3, mamba_simple, mha, mlp

__all__ = ["block", "mamba2", "mamba3", "mamba_simple", "mha", "mlp"]
