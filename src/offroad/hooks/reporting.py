"""What offroad did in this process: as data, and as the closing table."""

from __future__ import annotations

import atexit
import os
import sys
from contextlib import suppress

from offroad import _state

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Sequence
    from typing import Any

# The id of the process that asked for the table, while one is wanted.
_owner: str | None = None


def collect() -> dict[str, list[dict[str, Any]]]:
    from offroad.hooks import ledger

    return {
        "calls": [
            {"op": op, "backend": backend, "device": device, "count": count}
            for (op, backend, device), count in sorted(_state.calls.copy().items())
        ],
        "patches": [
            {"target": target, "status": entry.status, "reason": entry.reason}
            for target, entry in ledger.entries.copy().items()
        ],
    }


def table(rows: Sequence[dict[str, Any]]) -> list[str]:
    """Indented lines with the rows' keys as headings."""
    cells = [list(rows[0]), *([str(value) for value in row.values()] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return [("  " + "  ".join(map(str.ljust, line, widths))).rstrip() for line in cells]


def print_at_exit(owner: str | None) -> None:
    global _owner
    _owner = owner


def _print_table() -> None:
    global _owner
    is_owner = _owner == str(os.getpid())
    # Children print only if they did some work: programs start many idle helpers.
    if _owner is None or sys.stderr is None or not (is_owner or _state.calls):
        return
    _owner = None
    report = collect()
    lines = ["offroad report" + ("" if is_owner else f" (child process {os.getpid()})")]
    lines += table(report["calls"]) if report["calls"] else ["  no calls in this process"]
    if (extension := sys.modules.get("offroad.ops._extension")) and extension.module is None:
        lines.append(f"  no native back end: {extension.why_missing}")
    if report["patches"] and is_owner:
        lines += ["", *table(report["patches"])]
    with suppress(AttributeError, OSError, ValueError):
        sys.stdout.flush()  # so that the table comes last in a shared pipe
    sys.stderr.write("\n" + "\n".join(lines) + "\n")
    sys.stderr.flush()


def _after_fork() -> None:
    # A forked multiprocessing worker skips atexit, but runs these finalizers.
    if util := sys.modules.get("multiprocessing.util"):
        util.register_after_fork(_print_table, lambda _: util.Finalize(None, _print_table, exitpriority=0))


atexit.register(_print_table)
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
