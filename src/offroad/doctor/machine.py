"""What works on this machine, and why."""

import platform
from importlib.metadata import version
from typing import Any

import torch

from offroad.base.devices import ACCELERATORS
from offroad.doctor import checks, packages
from offroad.jit import cache, toolchain
from offroad.ops import _devices, _extension
from offroad.probe import gpus
from offroad.probe.identity import cpu_name


def examine() -> dict[str, Any]:
    gpus.announce()
    found = devices()
    types = list(dict.fromkeys(torch.device(row["device"]).type for row in found))
    results = [row for device in types for row in checks.self_checks(device)]
    return {
        "ok": all(row["result"] != "failed" for row in results),
        "versions": {
            "offroad": version("offroad"),
            "torch": torch.__version__,
            "python": platform.python_version(),
        },
        "native": native(),
        "kernels": own_kernels(),
        "devices": found,
        "packages": packages.states(),
        "backends": [row for device in types for row in checks.choices(device)],
        "checks": results,
        "probes": packages.verdicts(),  # last, since choosing a back end may add one
    }


def devices() -> list[dict[str, str]]:
    found = [{"device": "cpu", "name": cpu_name()}]
    for kind in ACCELERATORS:
        for index in range(_devices.count(kind)):
            module = getattr(torch, kind)
            name = module.get_device_name(index) if hasattr(module, "get_device_name") else kind
            found.append({"device": f"{kind}:{index}", "name": name})
    return found


def native() -> dict[str, Any]:
    if _extension.module is None:
        return {"loaded": False, "reason": _extension.why_missing}
    return {
        "loaded": True,
        "isa": _extension.module.active_isa(),
        "supported_isas": _extension.module.supported_isas(),
        "threads": torch.get_num_threads() if _extension.threaded else 1,
    }


def own_kernels() -> dict[str, Any]:
    count, size = cache.usage()
    return {
        "compiler": " ".join(toolchain.compiler()) or None,
        "folder": str(cache.folder()),
        "count": count,
        "bytes": size,
    }
