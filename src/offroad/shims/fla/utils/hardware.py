"""The facts about the device that programs' own fla-style ops import. No vendor's feature is claimed."""

import contextlib
import functools
import platform
from typing import Any

import torch

__all__ = [
    "IS_AMD",
    "IS_AMD_TMA_ARCH",
    "IS_ARM",
    "IS_ASCEND_950",
    "IS_BF16X3_SUPPORTED",
    "IS_GATHER_SUPPORTED",
    "IS_INTEL",
    "IS_INTEL_ALCHEMIST",
    "IS_NPU",
    "IS_NVIDIA",
    "IS_NVIDIA_BLACKWELL",
    "IS_NVIDIA_HOPPER",
    "IS_NVIDIA_SM100",
    "IS_NVIDIA_SM120",
    "IS_TF32_SUPPORTED",
    "IS_TMA_SUPPORTED",
    "autocast_custom_bwd",
    "autocast_custom_fwd",
    "check_shared_mem",
    "custom_device_ctx",
    "device",
    "device_name",
    "device_platform",
    "get_all_max_shared_mem",
    "get_available_device",
    "get_multiprocessor_count",
    "map_triton_backend_to_torch_device",
    "maxnreg_kwargs",
]

IS_AMD = IS_AMD_TMA_ARCH = IS_ASCEND_950 = IS_INTEL = IS_INTEL_ALCHEMIST = IS_NPU = False
IS_NVIDIA = IS_NVIDIA_BLACKWELL = IS_NVIDIA_HOPPER = IS_NVIDIA_SM100 = IS_NVIDIA_SM120 = False
IS_BF16X3_SUPPORTED = IS_GATHER_SUPPORTED = IS_TF32_SUPPORTED = IS_TMA_SUPPORTED = False
IS_ARM = platform.machine().lower() in ("aarch64", "arm64")
maxnreg_kwargs: dict[str, Any] = {}

_accelerator = torch.accelerator.current_accelerator(check_available=True)
device = device_name = device_platform = "cpu" if _accelerator is None else _accelerator.type

# torch's autocast decorators must be told a device, and fla's callers name none.
autocast_custom_fwd = functools.partial(torch.amp.custom_fwd, device_type=device)
autocast_custom_bwd = functools.partial(torch.amp.custom_bwd, device_type=device)


def __getattr__(name: str) -> Any:
    """A module in `__all__` would be taken for one of fla's own."""
    if name != "device_torch_lib":
        raise AttributeError(f"offroad's fla.utils has no attribute {name!r}")
    return torch.get_device_module(device)


def get_available_device() -> str:
    return device


map_triton_backend_to_torch_device = get_available_device


def get_multiprocessor_count(tensor_idx: int = 0, *, use_aicore: bool = False) -> int:
    """This and the next two give what upstream's give when no driver answers."""
    return 1


def get_all_max_shared_mem() -> list[int]:
    return [-1]


def check_shared_mem(arch: str = "none", tensor_idx: int = 0) -> bool:
    return False


def custom_device_ctx(index: int | None) -> contextlib.AbstractContextManager[Any]:
    return contextlib.nullcontext() if device == "cpu" else torch.accelerator.device_index(index)
