"""Whether this torch can use the NVIDIA cards that the driver lists.

Nothing here starts CUDA, which would break forks and fix CUDA_VISIBLE_DEVICES. So only what is certain is said.
"""

import ctypes
import os
import re
import sys
from contextlib import suppress
from functools import cache
from typing import NamedTuple

from offroad.base import report
from offroad.probe import identity


class Card(NamedTuple):
    name: str
    capability: tuple[int, int]


@cache
def cards() -> list[Card]:
    """Empty unless the driver describes every one."""
    with suppress(OSError, AttributeError):
        nvml = ctypes.CDLL("nvml.dll" if os.name == "nt" else "libnvidia-ml.so.1")
        count, found = ctypes.c_uint(), []
        if nvml.nvmlInit_v2() or nvml.nvmlDeviceGetCount_v2(ctypes.byref(count)):
            return []
        for index in range(count.value):
            card, name = ctypes.c_void_p(), ctypes.create_string_buffer(96)
            major, minor = ctypes.c_int(), ctypes.c_int()
            if (
                nvml.nvmlDeviceGetHandleByIndex_v2(index, ctypes.byref(card))
                or nvml.nvmlDeviceGetName(card, name, len(name))
                or nvml.nvmlDeviceGetCudaComputeCapability(card, ctypes.byref(major), ctypes.byref(minor))
            ):
                return []
            found.append(Card(name.value.decode(errors="replace"), (major.value, minor.value)))
        return found
    return []


def _runs_on(card: Card, targets: str) -> bool:
    """A binary runs within its major version, and PTX on any later card."""
    return any(
        (int(major), int(minor)) <= card.capability
        and (form == "compute" or int(major) == card.capability[0])
        for form, major, minor in re.findall(r"(sm|compute)_(\d+)(\d)", targets)
    )


def fault() -> str | None:
    """Why no card can be used. None if one may be, or if there is none."""
    torch = sys.modules["torch"]
    ours = f"torch {torch.__version__}"
    if torch.version.hip:
        return None
    if torch.version.cuda is None:
        # A plug-in may have made torch.cuda stand for its own device.
        is_listed = not torch.cuda.is_available() and (torch.cuda.device_count() or cards())
        return f"{ours} was built without CUDA" if is_listed else None
    if not torch.cuda.device_count():
        return None
    if (driver := identity.cuda_version()) is None and (cards() or not torch.cuda.is_available()):
        return "the driver's CUDA library cannot be loaded"  # as in a container that was given only NVML
    if driver and driver // 1000 < int(torch.version.cuda.partition(".")[0]):
        supported = f"{driver // 1000}.{driver % 1000 // 10}"
        return f"{ours} needs a driver for CUDA {torch.version.cuda}, and this one is for {supported}"
    targets = torch._C._cuda_getArchFlags()
    if targets and cards() and not any(_runs_on(card, targets) for card in cards()):
        name, (major, minor) = cards()[0]
        return f"{ours} has no code for the {name}, which is sm_{major}{minor}; it was built for {targets}"
    return None


def announce() -> None:
    """Tell the user, once, why a GPU is passed over."""
    if "gpu" not in report.events and (why := fault()):
        sentence = f"the GPU is not used: {why}"
        report.event("gpu", "skipped", sentence, report.ATTENTION)
        with suppress(AttributeError, OSError, ValueError):
            sys.stderr.write(f"offroad: {sentence}\n")
