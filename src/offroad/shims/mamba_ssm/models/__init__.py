"""Upstream's root imports these, so programs reach them as attributes."""

from offroad.shims.mamba_ssm.models import config_mamba, mixer_seq_simple

__all__ = ["config_mamba", "mixer_seq_simple"]
