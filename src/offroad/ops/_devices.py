"""Which devices this machine has, and which dtypes they take."""

from importlib import import_module
from importlib.util import find_spec

import torch

ACCELERATORS = ("cuda", "npu", "xpu", "mps")  # in order of preference


def count(kind: str) -> int:
    """How many devices of this kind torch can use. For CUDA, asking starts the driver."""
    if kind == "npu" and not hasattr(torch, "npu") and find_spec("torch_npu"):
        try:
            import_module("torch_npu")
        except (ImportError, OSError, RuntimeError):  # installed without its driver
            return 0
    module = getattr(torch, kind, None)
    return module.device_count() if module is not None and module.is_available() else 0


def has_dtype(device: torch.device | str, dtype: torch.dtype) -> bool:
    try:
        torch.ones(1, dtype=torch.float32, device=device).to(dtype).float()
    except (RuntimeError, TypeError):
        return False
    return True
