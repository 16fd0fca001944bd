"""Names `--device cpu` in the error of a program whose requests for CUDA go to another accelerator.

`.cuda()` gives the accelerator there, while what the program chose by `is_available()` stays on the CPU. The accelerator
may also lack float64. torch raises in C++, so its error is amended when it is caught or shown.
"""

import ast
import re
import sys
import threading
import traceback
from collections.abc import Callable, Iterable
from types import FrameType
from typing import Any

from offroad.base import devices, ledger, report
from offroad.redirect import syntax

_REMEDY = "`offroad run --device cpu` keeps all on the CPU"
# How torch and its back ends say so without naming both.
_TWO_DEVICES = re.compile(r"same device|Placeholder storage|Input type \(\S+(Tensor|Type)\) and weight")
_NO_FLOAT64 = re.compile(r"(support|has no|implemented for) .*(float64|complex128|DT_DOUBLE)")

_accelerator: str | None = None
# The gates that were shown a CPU tensor in its place, as (file, line), with the file's tree.
_closed_gates: dict[tuple[str, int], ast.Module] = {}


def note_accelerator(kind: str) -> None:
    global _accelerator
    if _accelerator is not None:
        return
    _accelerator = kind
    for label, owner, name, error_of in (
        ("sys.excepthook", sys, "excepthook", lambda args: args[1]),
        ("threading.excepthook", threading, "excepthook", lambda args: args[0].exc_value),
        # What logging and `traceback.print_exc` use, for an error that the program catches.
        ("traceback", traceback.TracebackException, "__init__", lambda args: args[2] if args[2:] else None),
    ):
        restore = ledger.swap(owner, name, _amending(getattr(owner, name), error_of))
        ledger.record(
            f"redirect.{label}", "applied", "an error that the device caused names the remedy", restore
        )


def note_closed_gate(frame: FrameType, tree: ast.Module, kind: str) -> None:
    _closed_gates[frame.f_code.co_filename, frame.f_lineno] = tree
    note_accelerator(kind)


def stop() -> None:
    global _accelerator
    _accelerator = None
    _closed_gates.clear()


def _amending(original: Callable[..., Any], error_of: Callable[[Any], Any]) -> Callable[..., Any]:
    def show(*args: Any, **kwargs: Any) -> Any:
        error, seen = error_of(args), set()
        while isinstance(error, Exception) and id(error) not in seen:
            seen.add(id(error))
            if (sentence := amend(error)) and "redirect.advice" not in report.events:
                report.event("redirect.advice", "applied", sentence, report.ATTENTION)
            error = error.__cause__ or (None if error.__suppress_context__ else error.__context__)
        return original(*args, **kwargs)

    return show


def amend(error: BaseException) -> str | None:
    """Gives the sentence that the error now holds, if the device is its cause."""
    if (sentence := about_error(error)) is None or _REMEDY in _text(error):
        return sentence
    if not error.args or (len(error.args) == 1 and isinstance(error.args[0], str)):
        error.args = ("\n".join([*error.args, f"offroad: {sentence}"]),)
    if _REMEDY not in _text(error):  # its class words it in another way
        error.add_note(f"offroad: {sentence}")
    return sentence


def _text(error: BaseException) -> str:
    try:
        return "\n".join([str(error), *getattr(error, "__notes__", ())])
    except Exception:  # a class of the program's may fail to word itself
        return ""


def about_error(error: BaseException | None) -> str | None:
    """None if the device is not the cause."""
    if _accelerator is None or error is None:
        return None
    if sentence := about_gates(traceback.walk_tb(error.__traceback__)):
        return sentence
    text, is_narrow = _text(error), not devices.row(_accelerator).has_wide_types
    if is_narrow and isinstance(error, RuntimeError | TypeError) and _NO_FLOAT64.search(text):
        return f"the program's requests for CUDA go to {_accelerator}, which has no float64; {_REMEDY}"
    if isinstance(error, RuntimeError | ValueError) and not isinstance(error, NotImplementedError):
        names_both = all(re.search(rf"\b{kind}", text, re.IGNORECASE) for kind in ("cpu", _accelerator))
        if names_both or _TWO_DEVICES.search(text):
            return _with_remedy("the program has tensors on the CPU")
    return None


def about_gates(frames: Iterable[tuple[FrameType, int]]) -> str | None:
    """For a failure in these frames."""
    for frame, at in frames:
        for (filename, line), tree in _closed_gates.copy().items():
            if frame.f_code.co_filename == filename and at in _lines_that_give_up(tree, line):
                return _with_remedy(f"the program's check for CUDA at {filename}:{line} was shown the CPU")
    return None


def _with_remedy(cause: str) -> str:
    return f"{cause}, while its requests for CUDA go to {_accelerator}; {_REMEDY}"


def _lines_that_give_up(tree: ast.Module, line: int) -> set[int]:
    """Where the gate whose test is at this line raises or exits."""
    for node in ast.walk(tree):
        for field in ("body", "orelse", "finalbody"):
            block = getattr(node, field, None)
            for i, gate in enumerate(block if isinstance(block, list) else ()):
                if isinstance(gate, ast.Assert) and line in _span(gate):
                    return set(_span(gate))
                if isinstance(gate, ast.If) and line in _span(gate.test):
                    branches = (gate.body, gate.orelse or block[i + 1 : i + 2])  # type: ignore[index]
                    return {at for each in branches if syntax.raised_by(each) for at in _span(each[-1])}
    return set()


def _span(node: ast.stmt | ast.expr) -> range:
    return range(node.lineno, (node.end_lineno or node.lineno) + 1)
