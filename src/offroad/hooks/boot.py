"""Turns offroad on and off in a process. This runs at interpreter start, so it imports next to nothing."""

from __future__ import annotations

import os
import sys

from offroad import _state
from offroad.hooks import finder

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Mapping
    from typing import Any

# Children inherit these, and offroad.pth reads the first.
ACTIVE, BACKEND, REPORT = "OFFROAD_ACTIVE", "OFFROAD_BACKEND", "OFFROAD_REPORT"
INHERITED = (ACTIVE, BACKEND, REPORT)


def from_environment() -> None:
    """Activate as the environment says. Python may run offroad.pth twice."""
    backend = os.environ.get(BACKEND) or None
    _check_backend(backend)
    _state.active, _state.backend = True, backend
    if owner := os.environ.get(REPORT):
        from offroad.hooks import reporting

        reporting.print_at_exit(owner)
    finder.start()


def vllm_plugin() -> None:
    """vLLM calls this in each of its processes. A Ray worker gets our variables only after it has started."""
    asked = os.environ.get(ACTIVE) == "1" or "offroad" in os.environ.get("VLLM_PLUGINS", "").split(",")
    if asked and not finder.is_started():
        from_environment()
        finder.catch_up()


def _check_backend(backend: object) -> None:
    if backend is not None and backend not in _state.BACKENDS:
        raise ValueError(f"backend must be {' or '.join(_state.BACKENDS)}, not {backend!r}")


def export(options: Mapping[str, Any]) -> None:
    """Check the options and put them in the environment, for this process and its children."""
    if unknown := sorted(set(options) - {"backend", "report"}):
        raise TypeError(f"unknown option {unknown[0]!r}: the options are backend and report")
    _check_backend(options.get("backend"))
    if options.get("backend") == "native":
        from importlib.util import find_spec

        if find_spec("offroad._native") is None:
            raise RuntimeError(
                "the native back end was asked for, but offroad was installed without a C++ compiler"
            )

    os.environ[ACTIVE] = "1"
    values = {
        "backend": (BACKEND, options.get("backend")),
        "report": (REPORT, options.get("report") and os.getpid()),
    }
    for option, (variable, value) in values.items():
        if value:
            os.environ[variable] = str(value)
        elif option in options:
            os.environ.pop(variable, None)


def install(options: Mapping[str, Any]) -> None:
    was_active = finder.is_started()
    export(options)
    from_environment()
    if "report" in options and not options["report"]:
        _cancel_report()
    if not was_active and (late := finder.catch_up()):
        import warnings

        warnings.warn(
            f"offroad.install() ran after {', '.join(late)} had been imported. Names in modules were rebound, but "
            "copies held elsewhere, such as in closures, were not. Call it earlier, or use `offroad run`.",
            RuntimeWarning,
            stacklevel=3,
        )


def uninstall() -> None:
    finder.stop()
    _cancel_report()
    _state.active, _state.backend = False, None
    for variable in INHERITED:
        os.environ.pop(variable, None)


def _cancel_report() -> None:
    if reporting := sys.modules.get("offroad.hooks.reporting"):
        reporting.print_at_exit(None)
