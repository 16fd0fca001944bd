"""Chooses the device and the precision to speak with."""

import threading

import torch

from offroad.base.devices import ACCELERATORS
from offroad.base.errors import InputError
from offroad.ops._devices import count, has_dtype
from offroad.probe import gpus

DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}

# Held for all of torch's work, since two threads on MPS at once can end the process.
IN_USE = threading.RLock()


def choose_device(wanted: str | torch.device) -> torch.device:
    if wanted == "auto":
        gpus.announce()
        return torch.device(next((kind for kind in ACCELERATORS if count(kind)), "cpu"))
    kind, colon, index = str(wanted).partition(":")
    if kind not in ("cpu", *ACCELERATORS) or (colon and not index.isdecimal()):
        raise InputError(f"device must be auto, cpu or one of {', '.join(ACCELERATORS)}, not {str(wanted)!r}")
    if int(index or 0) >= count(kind):
        why = f": {fault}" if kind == "cuda" and (fault := gpus.fault()) else ""
        raise InputError(f"the device {wanted} is not available on this machine{why}")
    return torch.device(wanted)


def _has_bf16(device: torch.device) -> bool:
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return has_dtype(device, torch.bfloat16)


def choose_dtype(wanted: str | torch.dtype | None, device: torch.device) -> torch.dtype:
    if wanted is None:
        return torch.bfloat16 if _has_bf16(device) else torch.float16
    dtype = DTYPES.get(str(wanted).removeprefix("torch."))
    if dtype is None:
        raise InputError(f"dtype must be {' or '.join(DTYPES)}, not {wanted!r}")
    if dtype == torch.bfloat16 and device.type != "cuda" and not _has_bf16(device):
        raise InputError(f"the device {device} has no bfloat16: use float16 or float32")
    return dtype
