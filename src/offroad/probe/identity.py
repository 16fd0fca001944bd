"""What a verdict depends on: the model of device, its driver, and the files that are installed."""

import ctypes
import hashlib
import os
import platform
import sys
from contextlib import suppress
from pathlib import Path
from typing import Any

from offroad.base import devices
from offroad.catalog import installed


def _properties(device: Any) -> Any:
    read = getattr(getattr(sys.modules["torch"], device.type, None), "get_device_properties", None)
    return read(device) if read else None


def cpu_name() -> str:
    with suppress(OSError), open("/proc/cpuinfo") as lines:
        for line in lines:
            name, _, value = map(str.strip, line.partition(":"))
            if name in ("model name", "CPU part"):
                return value if name == "model name" else f"{platform.machine()} part {value}"
    return platform.processor() or platform.machine()


def device_name(device: Any) -> str:
    """The same for two cards of one model, so that ranks share a verdict."""
    found = _properties(device)
    if found is None:
        return cpu_name() if device.type == "cpu" else f"{device.type} ({platform.machine()})"
    capability = f" ({found.major}.{found.minor})" if hasattr(found, "major") else ""
    return f"{getattr(found, 'name', device.type)}{capability}"


def cuda_version() -> int | None:
    """The newest CUDA that the driver runs, as 12040 for 12.4. Asking does not start it."""
    with suppress(OSError, AttributeError):
        version = ctypes.c_int()
        library = ctypes.CDLL("nvcuda.dll" if os.name == "nt" else "libcuda.so.1")
        library.cuDriverGetVersion(ctypes.byref(version))
        return version.value
    return None


def driver(device: Any) -> str:
    if device.type == "cpu":
        return ""
    parts = [platform.release(), str(getattr(_properties(device), "driver_version", ""))]
    for path in devices.row(device.type).driver_files:
        with suppress(OSError):
            parts.append(Path(path).read_text(errors="replace").strip())
    # A container may hide /sys, or bring a newer library than the kernel's.
    if device.type == "cuda" and (version := cuda_version()):
        parts.append(str(version))
    return " ".join(filter(None, parts))


def installation(package: str) -> str:
    """Changes with any version that matters, and also when a package is rebuilt under the same number."""
    files = [
        sys.version,
        os.environ.get("FLASH_ATTENTION_TRITON_AMD_ENABLE"),
        *map(_files, (package, "torch", "triton", "offroad")),
    ]
    return hashlib.sha256(repr(files).encode(errors="replace")).hexdigest()


def _files(package: str) -> list[tuple[str, int, int]]:
    """A package's top folder, and what lies beside it under its name: its metadata and its extensions."""
    spec = installed.real_spec(package) or getattr(sys.modules.get(package), "__spec__", None)
    if spec is None or spec.origin is None:
        return []
    top = Path(spec.origin)
    found = []
    with suppress(OSError):
        paths = [top]
        if spec.submodule_search_locations:
            top = top.parent
            paths += [path for path in top.iterdir() if path.is_file()]
        stem = package.removesuffix("_interface")
        paths += [
            path for path in top.parent.glob(f"{stem}*") if path.is_file() or path.suffix == ".dist-info"
        ]
        found = [(str(path), path.stat().st_size, path.stat().st_mtime_ns) for path in paths]
    return sorted(found)
