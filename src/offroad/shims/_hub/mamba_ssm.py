"""kernels-community/mamba-ssm."""

from offroad.shims._hub import mamba_layers as layers
from offroad.shims.mamba_ssm import Mamba, Mamba2, MambaLMHeadModel, models, modules, ops, utils
from offroad.shims.mamba_ssm.ops.selective_scan_interface import mamba_inner_fn, selective_scan_fn
from offroad.shims.mamba_ssm.ops.triton.selective_state_update import selective_state_update
from offroad.shims.mamba_ssm.ops.triton.ssd_combined import (
    mamba_chunk_scan_combined,
    mamba_split_conv1d_scan_combined,
)

__all__ = [
    "Mamba",
    "Mamba2",
    "MambaLMHeadModel",
    "falcon_mamba_inner_fn",
    "layers",
    "mamba_chunk_scan_combined",
    "mamba_inner_fn",
    "mamba_split_conv1d_scan_combined",
    "models",
    "modules",
    "ops",
    "selective_scan_fn",
    "selective_state_update",
    "utils",
]
__version__ = "2.2.4"

falcon_mamba_inner_fn = mamba_inner_fn
