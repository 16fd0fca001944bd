"""The report as a user reads it. Once this is imported, it is printed at exit if `--report` asks for that."""

from __future__ import annotations

import atexit
import os
import sys
from contextlib import suppress

from offroad.base import ledger, options, process, report

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterator, Sequence
    from typing import Any

WIDTH = 100


def table(rows: Sequence[dict[str, Any]]) -> list[str]:
    """Indented lines with the rows' keys as headings."""
    cells = [list(rows[0]), *([str(value) for value in row.values()] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return [("  " + "  ".join(map(str.ljust, line, widths))).rstrip() for line in cells]


def lines() -> Iterator[str]:
    from textwrap import wrap

    calls = report.collect()["calls"]
    yield "What ran"
    yield from table(calls) if calls else ["  None of offroad's ops ran in this process."]
    remarks = [*report.remarks.copy().values(), *_remarks_on_patches()]
    for heading in (report.REPLACED, report.SLOW, report.ATTENTION):
        yield heading
        for sentence in [sentence for under, sentence in remarks if under == heading] or ["Nothing"]:
            yield from wrap(
                f"{sentence}.", WIDTH, initial_indent="  ", subsequent_indent="    ", break_on_hyphens=False
            )


def _remarks_on_patches() -> Iterator[tuple[str, str]]:
    packages = set()
    for target, entry in ledger.entries.copy().items():
        if entry.status == "drifted":
            yield report.ATTENTION, f"{target} was not patched: {entry.reason}"
        elif entry.status == "applied" and target not in report.remarks:
            packages.add(target.partition(".")[0])
    # The rest are offroad's own names for groups of patches, and its way into the program.
    if names := sorted(packages.intersection(sys.modules) - sys.stdlib_module_names):
        yield report.REPLACED, f"Patched in memory: {', '.join(names)}. offroad.report() lists each patch"


def _print() -> None:
    is_requester = options.report == str(os.getpid())
    # Children print only if they did some work: programs start many idle helpers.
    if options.report is None or sys.stderr is None or not (is_requester or report.calls):
        return
    options.report = None  # a worker may run both atexit and its finalizers
    title = "offroad report" + ("" if is_requester else f" (child process {os.getpid()})")
    with suppress(AttributeError, OSError, ValueError):
        sys.stdout.flush()  # so that the report comes last in a shared pipe
    sys.stderr.write("\n".join(["", title, *lines(), ""]))
    sys.stderr.flush()


def _after_fork() -> None:
    # A forked multiprocessing worker skips atexit, but runs these finalizers.
    if util := sys.modules.get("multiprocessing.util"):
        util.register_after_fork(_print, lambda _: util.Finalize(None, _print, exitpriority=0))


if options.report == process.UNCLAIMED:
    options.report = os.environ[process.REPORT] = str(os.getpid())
atexit.register(_print)
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
