"""Finds out in a subprocess whether a kernel works, since one that does not may kill or hang its process."""

import sys
from contextlib import suppress
from typing import Any

from offroad.hooks import ledger
from offroad.hooks.probe import identity, process, store

# In place of a vendor's package: offroad's own Triton kernels.
TRITON = "triton"

# By trial, why it failed, or None. This name stands for all the trials that are not listed.
Faults = dict[str, str | None]
THE_REST = process.THE_REST


def kernel_faults(package: str, device: Any, dtype: Any, head_sizes: tuple[int, ...]) -> Faults | None:
    """The verdict on a package's kernels. None if there is none yet, and a graph is being captured."""
    subject = {
        "package": package,
        "device": identity.device_name(device),
        "dtype": str(dtype).removeprefix("torch."),
        "head_sizes": list(head_sizes),
    }
    key = subject | {"driver": identity.driver(device), "files": identity.installation(package)}
    key |= process.limits()
    if _is_capturing(device):
        return store.read(key)
    return store.read_or_find(key, lambda: process.run(subject | {"place": str(device)}))


def import_fault(package: str) -> str | None:
    """How importing a package kills or hangs a process. An exception is no fault: the importer can catch it."""
    subject = {"package": package}
    key = subject | {"files": identity.installation(package)} | process.limits()
    return store.read_or_find(key, lambda: process.run(subject)).get("import")


def _is_capturing(device: Any) -> bool:
    capturing = getattr(getattr(sys.modules["torch"], device.type, None), "is_current_stream_capturing", None)
    return bool(capturing and capturing())


def announce(name: str, device: Any, dtype: Any, head_sizes: tuple[int, ...], outcome: str) -> None:
    """Tell the user, once, that a kernel is not used."""
    details = [str(device), str(dtype).removeprefix("torch."), *(f"head size {n}" for n in head_sizes[:1])]
    target = f"{name} ({', '.join(details)})"
    if target not in ledger.entries:
        ledger.record(target, "applied", outcome)
        with suppress(AttributeError, OSError, ValueError):
            sys.stderr.write(f"offroad: {target} {outcome}\n")
