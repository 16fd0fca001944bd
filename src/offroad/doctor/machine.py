"""This machine's devices and CPU kernels."""

from typing import Any

import torch

from offroad.hooks.probe.identity import cpu_name
from offroad.ops import _devices, _extension


def devices() -> list[dict[str, str]]:
    found = [{"device": "cpu", "name": cpu_name()}]
    for kind in _devices.ACCELERATORS:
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
