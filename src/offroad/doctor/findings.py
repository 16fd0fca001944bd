"""What works on this machine, and why."""

import platform
from importlib.metadata import version
from typing import Any

import torch

from offroad.doctor import checks, machine, packages


def examine() -> dict[str, Any]:
    devices = machine.devices()
    types = list(dict.fromkeys(torch.device(row["device"]).type for row in devices))
    results = [row for device in types for row in checks.self_checks(device)]
    return {
        "ok": all(row["result"] != "failed" for row in results),
        "versions": {
            "offroad": version("offroad"),
            "torch": torch.__version__,
            "python": platform.python_version(),
        },
        "native": machine.native(),
        "devices": devices,
        "packages": packages.states(),
        "backends": [row for device in types for row in checks.choices(device)],
        "checks": results,
        "probes": packages.verdicts(),  # last, since choosing a back end may add one
    }
