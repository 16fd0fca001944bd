"""Turns offroad on and off in a process. This runs at interpreter start, so it imports next to nothing."""

from __future__ import annotations

import os
import sys
from importlib import import_module

from offroad import _state
from offroad.hooks import finder, versions

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Mapping
    from typing import Any

# Children inherit these, and offroad.pth reads the first.
ACTIVE, DEVICE, BACKEND, REPORT = "OFFROAD_ACTIVE", "OFFROAD_DEVICE", "OFFROAD_BACKEND", "OFFROAD_REPORT"
AS, FAST_LINEAR = "OFFROAD_AS", "OFFROAD_FAST_LINEAR"
INHERITED = (ACTIVE, DEVICE, BACKEND, REPORT, AS, FAST_LINEAR)

_OPTIONS = ("device", "backend", "report", "as_", "fast_linear")

_SOURCES = "offroad.redirect.sources"


def from_environment(before_main: bool = True) -> None:
    """Activate as the environment says. Python may run offroad.pth twice."""
    backend = os.environ.get(BACKEND) or None
    _check_backend(backend)
    device = os.environ.get(DEVICE) or "auto"
    _check_device(device)
    versions.choose(versions.parse(os.environ[AS]) if os.environ.get(AS) else {})
    _state.fast_linear = os.environ.get(FAST_LINEAR) != "0"
    is_new = not finder.is_started() or device != _state.device
    if is_new and finder.is_started():
        from offroad.hooks import ledger

        ledger.undo_within("redirect")
    _state.active, _state.device, _state.backend = True, device, backend
    if owner := os.environ.get(REPORT):
        from offroad.hooks import reporting

        reporting.print_at_exit(owner)
    finder.start()
    if is_new:
        import_module(_SOURCES).start(before_main)
        finder.catch_up_redirect()


def vllm_plugin() -> None:
    """vLLM calls this in each of its processes. A Ray worker gets our variables only after it has started."""
    asked = os.environ.get(ACTIVE) == "1" or "offroad" in os.environ.get("VLLM_PLUGINS", "").split(",")
    if asked and not finder.is_started():
        from_environment(before_main=False)
        finder.catch_up()


def _check_backend(backend: object) -> None:
    if backend is not None and backend not in _state.BACKENDS:
        raise ValueError(f"backend must be {' or '.join(_state.BACKENDS)}, not {backend!r}")


def _check_device(device: object) -> None:
    if device not in _state.DEVICES:
        raise ValueError(f"device must be one of {', '.join(_state.DEVICES)}, not {device!r}")


def export(options: Mapping[str, Any]) -> None:
    """Check the options and put them in the environment, for this process and its children."""
    if unknown := sorted(set(options) - set(_OPTIONS)):
        raise TypeError(f"unknown option {unknown[0]!r}: the options are {', '.join(_OPTIONS)}")
    played = versions.parse(options.get("as_") or ())
    if not isinstance(options.get("fast_linear", True), bool):
        raise TypeError(f"fast_linear must be True or False, not {options['fast_linear']!r}")
    _check_backend(options.get("backend"))
    device = "auto" if options.get("device") is None else options["device"]
    _check_device(device)
    if device in ("cuda", "mps", "xpu"):  # an npu comes from a plug-in, which the program may yet load
        import_module("offroad.redirect.target").require(device)
    if options.get("backend") == "native":
        from importlib.util import find_spec

        if find_spec("offroad._native") is None:
            raise RuntimeError(
                "the native back end was asked for, but offroad was installed without a C++ compiler"
            )

    os.environ[ACTIVE] = "1"
    values = {
        "device": (DEVICE, options.get("device")),
        "backend": (BACKEND, options.get("backend")),
        "report": (REPORT, options.get("report") and os.getpid()),
        "as_": (AS, ",".join(map("==".join, played.items()))),
        "fast_linear": (FAST_LINEAR, options.get("fast_linear") is False and "0"),
    }
    for option, (variable, value) in values.items():
        if value:
            os.environ[variable] = str(value)
        elif option in options:
            os.environ.pop(variable, None)


def install(options: Mapping[str, Any]) -> None:
    was_active = finder.is_started()
    export(options)
    from_environment(before_main=False)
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
    import_module(_SOURCES).stop()
    _state.active, _state.device, _state.backend = False, "auto", None
    _state.fast_linear = True
    versions.choose({})
    versions.forget(real=True)
    for variable in INHERITED:
        os.environ.pop(variable, None)


def _cancel_report() -> None:
    if reporting := sys.modules.get("offroad.hooks.reporting"):
        reporting.print_at_exit(None)
