"""The probe's child process: tries a package's kernels, and logs each step before it takes it."""

import json
import os
import signal
import sys
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from importlib import import_module
from typing import Any

import torch

from offroad.hooks import probe

# Seconds for one step. Triton compiles, and often tunes, on a kernel's first call.
_IMPORT_SECONDS, _CALL_SECONDS, _COMPILING_CALL_SECONDS = 60, 30, 300

# Each gives what is wrong, or None.
Step = Callable[[], str | None]


def main(request: dict[str, Any]) -> None:
    with suppress(ImportError):
        import resource

        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))

    def log(**event: object) -> None:
        with open(request["log"], "a") as file:
            file.write(json.dumps(event) + "\n")

    steps = _kernel_steps(request) if "place" in request else [("import", partial(_import, request), False)]
    for name, step, compiles in steps:
        usual = (
            _IMPORT_SECONDS if name == "import" else _COMPILING_CALL_SECONDS if compiles else _CALL_SECONDS
        )
        seconds = request["seconds"] or usual
        if hasattr(signal, "alarm"):  # in case the parent has gone
            signal.alarm(min(int(seconds) + 30, 1 << 30))
        log(trial=name, seconds=seconds)
        try:
            fault = step()
        except (Exception, SystemExit) as error:
            fault = f"raised {type(error).__name__}: {error}"
        log(trial=name, fault=fault)
    log(done=True)
    os._exit(0)  # a broken kernel may also hang the interpreter's shutdown


def _import(request: dict[str, Any]) -> None:
    with suppress(Exception, SystemExit):
        import_module(request["package"])


def _kernel_steps(request: dict[str, Any]) -> Iterator[tuple[str, Step, bool]]:
    """An error raised here is not the kernel's, so it ends the process between two steps."""
    kind = request["place"].partition(":")[0]
    if not hasattr(torch, kind):
        import_module(f"torch_{kind}")
    device, dtype = torch.device(request["place"]), getattr(torch, request["dtype"])
    if device.index and hasattr(getattr(torch, kind), "set_device"):
        getattr(torch, kind).set_device(device)
    if probe.identity.device_name(device) != request["device"]:
        sys.exit(f"a new process finds another device at {device}")
    torch.ones(1, device=device).cpu()
    torch.set_grad_enabled(False)
    sizes = tuple(request["head_sizes"])
    if request["package"] == probe.TRITON:
        from offroad.ops.attention.triton import selfcheck

        yield from ((name, step, True) for name, step in selfcheck.steps(device, dtype, sizes))
    else:
        from offroad.doctor import trials

        yield "import", partial(_import, request), False
        yield from trials.steps(request["package"], device, dtype, sizes)
