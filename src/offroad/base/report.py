"""What happened in this process: the calls, the events, and what a user should hear of them."""

from __future__ import annotations

import os

from offroad.base import ledger

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

# The headings of `--report`.
REPLACED, SLOW, ATTENTION = "Stood in for or redirected", "Slow", "Needs attention"

# By (op, back end, device type).
calls: dict[tuple[str, str, str], int] = {}

# By target: a status and a reason. Unlike a patch, an event changed nobody's object.
events: dict[str, tuple[str, str]] = {}

# By target: a heading, and the sentence to print under it.
remarks: dict[str, tuple[str, str]] = {}


def count(key: tuple[str, str, str], times: int = 1) -> None:
    calls[key] = calls.get(key, 0) + times


def event(target: str, status: str, reason: str, heading: str = "") -> None:
    """With a heading, the reason is also a remark."""
    events[target] = status, reason
    if heading:
        remark(target, heading, reason.replace("the ", "The ", 1) if reason.startswith("the ") else reason)


def remark(target: str, heading: str, sentence: str) -> None:
    remarks[target] = heading, sentence


def forget(package: str | None = None) -> None:
    """Drops the events and remarks within a package, or all."""
    for table in (events, remarks):
        for target in list(table):
            if package is None or ledger.is_within(target, package):
                del table[target]


def collect() -> dict[str, list[dict[str, Any]]]:
    patches = {target: (entry.status, entry.reason) for target, entry in ledger.entries.copy().items()}
    return {
        "calls": [
            {"op": op, "backend": backend, "device": device, "count": count}
            for (op, backend, device), count in sorted(calls.copy().items())
        ],
        "patches": [
            {"target": target, "status": status, "reason": reason}
            for target, (status, reason) in (patches | events).items()
        ],
    }


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=lambda: calls.clear())
