"""This machine's devices and CPU kernels."""

from typing import Any

import torch

from offroad.hooks.probe.identity import cpu_name
from offroad.ops import _extension


def devices() -> list[dict[str, str]]:
    found = [{"device": "cpu", "name": cpu_name()}]
    for kind in ("cuda", "npu", "xpu", "mps"):
        module: Any = getattr(torch, kind, None)
        for index in range(module.device_count()) if module and module.is_available() else ():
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
