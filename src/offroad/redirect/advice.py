"""One line of advice for a program that failed for want of a GPU."""

import ast
import atexit
import re
import sys
import traceback
from collections.abc import Callable
from contextlib import suppress
from types import FrameType
from typing import Any

from offroad.base import ledger, options, report
from offroad.catalog import libraries
from offroad.redirect import callers, remedies, syntax

_STARTS_WORK = {"Process", "Popen", "Thread", "submit", "apply_async", "remote", "system"}
_GPU = re.compile(r"\b(cuda|gpus?)\b", re.IGNORECASE)

# The lines, as (file, number), at which the program was told: whether that leaves it without workers.
_told: dict[tuple[str, int], bool] = {}
# The package of each such line that an installer put there. Many ask only to set themselves up.
_libraries: dict[tuple[str, int], str] = {}
_has_failed = False
# Of the last exit: the packages on its stack, and what to say if the device was its cause.
_exited_in: set[str] = set()
_exit_advice: str | None = None


def was_told(frame: FrameType) -> bool:
    return (frame.f_code.co_filename, frame.f_lineno) in _told


def note_refusal(frame: FrameType, leaves_no_workers: bool = False) -> None:
    if options.device != "auto":
        return
    _told[frame.f_code.co_filename, frame.f_lineno] = leaves_no_workers
    if callers.is_installed(frame) and not leaves_no_workers:
        _libraries[frame.f_code.co_filename, frame.f_lineno] = callers.package(frame)
    watch_exits()


def watch_exits() -> None:
    if "redirect.sys.exit" not in ledger.entries and ledger.is_applied("redirect"):
        restore = ledger.swap(sys, "exit", _noting_failure(sys.exit))
        ledger.record(
            "redirect.sys.exit", "applied", "a program that fails for want of a GPU gets advice", restore
        )


def start() -> Callable[[], None]:
    """Returns what stops it."""

    def stop() -> None:
        remedies.stop()
        atexit.unregister(_advise_at_exit)
        _told.clear()
        _libraries.clear()

    atexit.register(_advise_at_exit)
    return stop


def withdraw(frame: FrameType) -> None:
    """A gate at this line has given the program another answer."""
    _told.pop((frame.f_code.co_filename, frame.f_lineno), None)


def note_status(status: object) -> object:
    """The program is about to exit with this."""
    global _has_failed, _exited_in, _exit_advice
    _has_failed = bool(status)
    stack = list(traceback.walk_stack(sys._getframe()))
    _exited_in = {callers.package(frame) for frame, _ in stack}
    _exit_advice = remedies.about_gates(stack) or remedies.about_error(sys.exception())
    return status


def _noting_failure(original: Callable[..., Any]) -> Callable[..., Any]:
    def exit(status: object = None, /) -> None:
        original(*(() if note_status(status) is None else (status,)))

    return exit


def _advise_at_exit() -> None:
    error = getattr(sys, "last_value", None)
    if isinstance(error, Exception):  # a hook of the program's own may have shown it as it was
        sentence = remedies.about_error(error)
        frames = traceback.walk_tb(error.__traceback__)
        if not _GPU.search(" ".join(word for word in error.args if isinstance(word, str))):
            _forget_libraries(but={callers.package(frame) for frame, _ in frames})
    else:
        sentence = _exit_advice if _has_failed else None
        # An installed command exits with what its package has returned.
        if sys.argv and sys.argv[0].endswith((".py", "-c")):
            _forget_libraries(but=_exited_in)
    if sentence:
        _say(sentence)
    if isinstance(error, Exception) and not _told:
        _note_librarys_refusal(error)
    if _has_failed or isinstance(error, Exception):
        advise("failed")
    elif any(_told.values()):
        advise("started no workers")


def _forget_libraries(but: set[str]) -> None:
    for place, package in _libraries.items():
        if package not in but:
            _told.pop(place, None)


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
