"""Upstream's root imports these, so programs reach them as attributes."""

from offroad.shims.mamba_ssm.ops import selective_scan_interface, triton

__all__ = ["selective_scan_interface", "triton"]
