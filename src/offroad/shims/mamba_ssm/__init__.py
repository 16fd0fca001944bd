"""mamba-ssm."""

from offroad.shims._common import version_getter
from offroad.shims.mamba_ssm import models, modules, ops, utils
from offroad.shims.mamba_ssm.models.mixer_seq_simple import MambaLMHeadModel
from offroad.shims.mamba_ssm.modules.mamba2 import Mamba2
from offroad.shims.mamba_ssm.modules.mamba3 import Mamba3
from offroad.shims.mamba_ssm.modules.mamba_simple import Mamba
from offroad.shims.mamba_ssm.ops.selective_scan_interface import mamba_inner_fn, selective_scan_fn

__all__ = [
    "Mamba",
    "Mamba2",
    "Mamba3",
    "MambaLMHeadModel",
    "mamba_inner_fn",
    "models",
    "modules",
    "ops",
    "selective_scan_fn",
    "utils",
]
KERNELS = ["mamba_inner_fn", "selective_scan_fn"]

__getattr__ = version_getter("mamba-ssm")
