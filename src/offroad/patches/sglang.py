"""Turns SGLang's CPU engine on where the CPU is the device, and keeps SGLang off the FlashInfer stand-in."""

import functools
import inspect
import os
from collections.abc import Callable

from offroad.base import devices, ledger, options
from offroad.base.patching import Patch, applying
from offroad.catalog import installed
from offroad.redirect import target

_SWITCH = "SGLANG_USE_CPU_ENGINE"


def _choosing_the_cpu(original: Callable[[], bool]) -> Callable[[], bool]:
    """SGLang asks this once it has found no plug-in for a device. The rest of it then reads the variable."""

    @functools.wraps(original)
    def is_cpu_available() -> bool:
        if _SWITCH not in os.environ and _cpu_is_the_device():
            os.environ[_SWITCH] = "1"
            ledger.record(f"sglang.{_SWITCH}", "applied", "SGLang uses its CPU engine", _switch_off)
        return original()

    return is_cpu_available


def _switch_off() -> None:
    os.environ.pop(_SWITCH, None)


def _cpu_is_the_device() -> bool:
    if options.device != "auto":
        return options.device == "cpu"
    return not any(target.is_available(kind) for kind in (*devices.DEVICES, "hpu") if kind != "cpu")


def _only_the_vendors(original: Callable[[], bool]) -> Callable[[], bool]:
    """SGLang would import many more of FlashInfer's names than the stand-in has, and leave its own kernels."""
    uncached = inspect.unwrap(original)

    @functools.cache  # as the original is, and callers may clear it
    @functools.wraps(uncached)
    def is_flashinfer_available() -> bool:
        return installed.is_real("flashinfer") and uncached()

    return is_flashinfer_available


def rows(module: str) -> list[Patch]:
    if module.endswith("platforms"):
        return [
            Patch(module, "_is_cpu_available", _choosing_the_cpu, "the CPU needs no variable", optional=True)
        ]
    return [Patch(module, "is_flashinfer_available", _only_the_vendors, "the stand-in does not count")]


apply = applying(rows)
