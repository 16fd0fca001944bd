"""One line of advice for a program that failed for want of a GPU, or with its tensors on two devices."""

import ast
import atexit
import re
import sys
import threading
import traceback
from collections.abc import Callable
from contextlib import suppress
from types import FrameType
from typing import Any

from offroad.base import ledger, options, report
from offroad.catalog import libraries
from offroad.redirect import callers, syntax

_STARTS_WORK = {"Process", "Popen", "Thread", "submit", "apply_async", "remote", "system"}
_GPU = re.compile(r"\b(cuda|gpus?)\b", re.IGNORECASE)
# How torch and its back ends say so without naming both.
_TWO_DEVICES = re.compile(r"same device|Placeholder storage|Input type \(\S+(Tensor|Type)\) and weight")

# The lines, as (file, number), at which the program was told: whether that leaves it without workers.
_told: dict[tuple[str, int], bool] = {}
_has_failed = False

# The accelerator that stands in for CUDA, if one does, and the last gate that was shown a CPU tensor in its place.
_accelerator: str | None = None
_closed_gate: tuple[str, int] | None = None


def was_told(frame: FrameType) -> bool:
    return (frame.f_code.co_filename, frame.f_lineno) in _told


def note_refusal(frame: FrameType, leaves_no_workers: bool = False) -> None:
    if options.device != "auto":
        return
    _told[frame.f_code.co_filename, frame.f_lineno] = leaves_no_workers
    _watch_exits()


def note_accelerator(kind: str) -> None:
    """The program's requests for CUDA go there, while what it chose by `is_available()` stays on the CPU."""
    global _accelerator
    _accelerator = kind
    if "redirect.threading.excepthook" not in ledger.entries:
        restore = ledger.swap(threading, "excepthook", _advising(threading.excepthook))
        reason = "a thread that fails with tensors on two devices gets advice"
        ledger.record("redirect.threading.excepthook", "applied", reason, restore)


def note_closed_gate(frame: FrameType, kind: str) -> None:
    global _closed_gate
    _closed_gate = frame.f_code.co_filename, frame.f_lineno
    note_accelerator(kind)
    _watch_exits()


def _watch_exits() -> None:
    if "redirect.sys.exit" not in ledger.entries and ledger.is_applied("redirect"):
        restore = ledger.swap(sys, "exit", _noting_failure(sys.exit))
        ledger.record(
            "redirect.sys.exit", "applied", "a program that fails for want of a GPU gets advice", restore
        )


def start() -> Callable[[], None]:
    """Returns what stops it."""

    def stop() -> None:
        global _accelerator, _closed_gate
        _accelerator = _closed_gate = None
        atexit.unregister(_advise_at_exit)
        _told.clear()

    atexit.register(_advise_at_exit)
    return stop


def withdraw(frame: FrameType) -> None:
    """A gate at this line has given the program another answer."""
    _told.pop((frame.f_code.co_filename, frame.f_lineno), None)


def note_status(status: object) -> object:
    """The program is about to exit with this."""
    global _has_failed
    _has_failed = bool(status)
    return status


def _noting_failure(original: Callable[..., Any]) -> Callable[..., Any]:
    def exit(status: object = None, /) -> None:
        original(*(() if note_status(status) is None else (status,)))

    return exit


def _advising(original: Callable[[Any], object]) -> Callable[[Any], None]:
    def excepthook(failure: Any) -> None:
        original(failure)
        if isinstance(failure.exc_value, Exception):
            _advise_on_devices(failure.exc_value)

    return excepthook


def _advise_on_devices(error: Exception | None) -> None:
    """For a program that has raised this error, or has exited as a failure."""
    if _accelerator is None:
        return
    remedy = (
        f"while its requests for CUDA go to {_accelerator}; `offroad run --device cpu` keeps all on the CPU"
    )
    frames = traceback.walk_tb(error.__traceback__ if error else None)
    if _closed_gate and (error is None or any(_holds(frame, *_closed_gate) for frame, _ in frames)):
        _say(
            f"the program's check for CUDA at {_closed_gate[0]}:{_closed_gate[1]} was shown the CPU, {remedy}"
        )
    elif isinstance(error, RuntimeError | ValueError) and not isinstance(error, NotImplementedError):
        names_both = all(re.search(rf"\b{kind}", str(error), re.IGNORECASE) for kind in ("cpu", _accelerator))
        if names_both or _TWO_DEVICES.search(str(error)):
            _say(f"the program has tensors on the CPU, {remedy}")


def _holds(frame: FrameType, filename: str, line: int) -> bool:
    return frame.f_code.co_filename == filename and any(line == each for *_, each in frame.f_code.co_lines())


def _advise_at_exit() -> None:
    error = getattr(sys, "last_value", None)
    if isinstance(error, Exception):
        _advise_on_devices(error)
    elif _has_failed:
        _advise_on_devices(None)
    if isinstance(error, Exception) and not _told:
        _note_librarys_refusal(error)
    if _has_failed or isinstance(error, Exception):
        advise("failed")
    elif any(_told.values()):
        advise("started no workers")


def _note_librarys_refusal(error: Exception) -> None:
    """A library was told of no GPU in the program's stead, and says so."""
    frames = list(traceback.walk_tb(error.__traceback__))
    own = [(frame.f_code.co_filename, line) for frame, line in frames if callers.runs_program(frame)]
    is_librarys = bool(own) and callers.package(frames[-1][0]) in libraries.FOLLOWING_THE_PROGRAM
    if is_librarys and "redirect.device" not in report.events and _GPU.search(str(error)):
        _told[own[-1]] = False


def advise(outcome: str) -> None:
    if _told:
        filename, line = next(iter(_told))
        _say(
            f"the program was told of no GPU at {filename}:{line}, and {outcome}; try `offroad run --device cpu`"
        )


def _say(sentence: str) -> None:
    if "redirect.advice" in report.events:
        return
    report.event("redirect.advice", "applied", sentence, report.ATTENTION)
    with suppress(AttributeError, OSError, ValueError):
        sys.stderr.write(f"offroad: {sentence}\n")


def starts_a_worker_for_each(tree: ast.AST, line: int) -> bool:
    """Whether the device count at this line bounds a loop that starts workers, and is never tested."""
    counts, nodes = {"device_count"}, list(ast.walk(tree))
    for node in nodes:
        if isinstance(node, ast.Assign) and node.lineno == line and _is_count(node.value, counts):
            counts |= set(map(syntax.last_name, node.targets))
    functions = {node.name: node.args.args for node in nodes if isinstance(node, ast.FunctionDef)}
    for node in nodes:
        if isinstance(node, ast.Call) and (parameters := functions.get(syntax.last_name(node))):
            given = [*zip((each.arg for each in parameters), node.args, strict=False)]
            given += [(each.arg or "", each.value) for each in node.keywords]
            counts |= {name for name, value in given if _is_count(value, counts)}
    tests = [node.test for node in nodes if isinstance(node, ast.If | ast.IfExp)]
    if any(syntax.last_name(part) in {*counts, "is_available"} for test in tests for part in ast.walk(test)):
        return False
    for node in nodes:
        loops = [node] if isinstance(node, ast.For) else getattr(node, "generators", ())
        if any(_is_count(loop.iter, counts) for loop in loops) and any(
            isinstance(part, ast.Call) and syntax.last_name(part) in _STARTS_WORK for part in ast.walk(node)
        ):
            return True
    return False


def _is_count(node: ast.AST, counts: set[str]) -> bool:
    """The count itself, or a range or list of that length."""
    if isinstance(node, ast.Call) and syntax.last_name(node) in ("range", "list", "enumerate") and node.args:
        return _is_count(node.args[-1], counts)
    return syntax.last_name(node) in counts
