"""Which devices this machine has, and which dtypes they take."""

from functools import cache
from importlib import import_module
from importlib.util import find_spec

import torch

from offroad.base import devices
from offroad.probe import gpus


def count(kind: str) -> int:
    """How many devices of this kind torch can use. For CUDA, asking starts the driver."""
    if kind == "cuda" and gpus.fault():
        return 0
    if devices.row(kind).is_plug_in and not hasattr(torch, kind) and find_spec(f"torch_{kind}"):
        try:
            import_module(f"torch_{kind}")
        except (ImportError, OSError, RuntimeError):  # installed without its driver
            return 0
    module = getattr(torch, kind, None)
    return module.device_count() if module is not None and module.is_available() else 0


@cache
def predates_ampere(device: torch.device) -> bool:
    """An NVIDIA card below capability 8.0, such as a T4."""
    return (
        device.type == "cuda" and not torch.version.hip and torch.cuda.get_device_capability(device) < (8, 0)
    )


def has_dtype(device: torch.device | str, dtype: torch.dtype) -> bool:
    try:
        torch.ones(1, dtype=torch.float32, device=device).to(dtype).float()
    except (RuntimeError, TypeError):
        return False
    return True
