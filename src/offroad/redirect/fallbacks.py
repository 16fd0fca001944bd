"""Finds out whether the program would carry on by itself after an error that CUDA's absence causes."""

import ast
import functools
import linecache
import traceback
from collections.abc import Callable, Collection, Iterable, Iterator
from types import FrameType

from offroad.base import options, report
from offroad.catalog import libraries
from offroad.redirect import advice, callers, handlers, syntax

_UNBOUND = object()

# Whether the last fallback that was found lets the AssertionError of torch's CPU build through.
expects_cudas_build = False


@functools.cache
def tree_of(filename: str) -> ast.Module:
    source = callers.command() if filename == "<string>" else "".join(linecache.getlines(filename))
    try:
        return ast.parse(source)
    except (SyntaxError, ValueError):  # the file has changed since it was loaded
        return ast.Module([], [])


@functools.cache
def _guards(filename: str) -> list[handlers.Guard]:
    return list(handlers.guards(tree_of(filename)))[::-1]


def _first_line(frame: FrameType) -> int:
    return 0 if frame.f_code.co_name == "<module>" else frame.f_code.co_firstlineno


def own_frames(origin: FrameType) -> Iterator[FrameType]:
    """This frame, and the program's above it. A framework's catch-all, as in a web server, is no fallback."""
    yield origin
    packages, has_met_program = {callers.package(origin)}, callers.runs_program(origin)
    frame = origin.f_back
    while frame is not None:
        is_program = callers.runs_program(frame)
        if is_program and not has_met_program:  # which asked through a library
            packages, has_met_program = {callers.package(frame)}, True
        if callers.package(frame) in packages or (is_program and not callers.is_installed(frame)):
            yield frame
        frame = frame.f_back


def catcher(
    frames: Iterable[FrameType],
    errors: Collection[str],
    file_of: Callable[[FrameType], str] = callers.file_of,
) -> tuple[FrameType, handlers.Guard, ast.ExceptHandler] | None:
    """The first handler in these frames that catches such an error, and raises no other."""
    for frame in frames:
        for guard in _guards(file_of(frame)) if frame.f_code.co_exceptiontable else ():
            # A function that is defined inside a `try` does not run inside it.
            if frame.f_lineno not in guard.lines or guard.lines.start < _first_line(frame):
                continue
            if (handler := guard.handler_of(errors, frame.f_globals)) is None:
                continue
            if not (raised := syntax.raised_by(handler.body)):
                return frame, guard, handler
            errors = errors if raised in ("Exception", handler.name) else (raised,)
    return None


def is_caught(
    origin: FrameType, errors: Collection[str], far: bool = True, is_question: bool = False
) -> bool:
    """A question asks about the GPU and puts nothing on it. A device given by name overrules any fallback."""
    global expects_cudas_build
    if options.device != "auto":
        return False
    if (found := catcher(own_frames(origin) if far else (origin,), errors)) is None:
        return False
    frame, guard, handler = found
    if callers.runs_program(frame) and not _is_fallback(origin, frame, guard, handler, is_question):
        return False
    where = f"{callers.file_of(frame)}:{frame.f_lineno}"
    reason = f"{where} has its own way without CUDA; name a device to redirect it"
    report.event("redirect.fallback", "skipped", reason, report.ATTENTION)
    expects_cudas_build = guard.handler_of(("AssertionError",), frame.f_globals) is None
    if callers.runs_program(frame):
        advice.note_refusal(frame)
    return True


def survives_import_error(origin: FrameType) -> bool:
    """Whether the program, or a library through which it imports, would carry on without the module."""
    own = set(own_frames(origin))
    for frame, _ in traceback.walk_stack(origin):
        is_library = callers.package(frame) in (
            "torch",
            *libraries.CHOOSING_DEVICES,
            *libraries.FOLLOWING_THE_PROGRAM,
        )
        if (frame in own or is_library) and import_handler(frame):
            return True
    return False


def import_handler(frame: FrameType) -> ast.ExceptHandler | None:
    """The handler with which this frame would carry on after an ImportError."""
    for guard in _guards(callers.file_of(frame)) if frame.f_code.co_exceptiontable else ():
        if frame.f_lineno in guard.lines and guard.lines.start >= _first_line(frame):
            handler = guard.handler_of(("ImportError", "ModuleNotFoundError"), frame.f_globals)
            if handler is not None and not syntax.raised_by(handler.body):
                return handler
    return None


def _is_fallback(
    origin: FrameType, frame: FrameType, guard: handlers.Guard, handler: ast.ExceptHandler, is_question: bool
) -> bool:
    if handlers.is_for_memory(handler) and not is_question:
        return False
    if not handlers.only_reports(handler, may_set_flags=True):
        return True
    has_work_left = _has_work_left(frame, guard.lines.stop)
    if has_work_left and not handlers.only_reports(handler):
        return True
    # The handler only logs. That is a fallback if the program has work left, and all that the work needs.
    tree = tree_of(callers.file_of(frame))
    scope = _scope(tree, _first_line(frame)) or tree
    supplied = handlers.assigned(handler)
    values = [_value(frame, name) for name in handlers.results(guard, scope, tree) if name not in supplied]
    if any(value is _UNBOUND for value in values):
        return False
    is_probe = _loses_no_work(origin, frame, guard.lines.stop)
    if is_probe and (is_question or handlers.returns_a_verdict(guard)):
        return True
    if not has_work_left or is_question or handlers.names_a_device(handler.body):
        return has_work_left
    is_about_device = handlers.names_a_device(guard.body) and not handlers.skips_an_input(guard, scope)
    is_about_device |= is_probe and not any(map(handlers.is_tally, handler.body))
    return is_about_device and all(value is not None for value in values)


def _loses_no_work(origin: FrameType, catching: FrameType, end: int) -> bool:
    """Whether all that the error would skip is about the device."""
    for frame in own_frames(origin):
        skipped = [each for each in _remaining(frame) if frame is not catching or each.lineno < end]
        if not handlers.only_places(skipped, but=frame is not origin):  # a caller has one call under way
            return False
        if frame is catching:
            break
    return True


def _value(frame: FrameType, name: str) -> object:
    path = name.split(".")
    value = frame.f_locals.get(path[0], frame.f_globals.get(path[0], _UNBOUND))
    for attribute in path[1:]:
        value = getattr(value, attribute, _UNBOUND)
    return value


def _has_work_left(origin: FrameType, end: int) -> bool:
    """After the guard in this frame, or in one of its callers."""
    return any(
        not handlers.is_idle(statement)
        for frame in own_frames(origin)
        for statement in _remaining(frame)[1:]
        if frame is not origin or statement.lineno >= end
    )


def _remaining(frame: FrameType) -> list[ast.stmt]:
    scope = _scope(tree_of(callers.file_of(frame)), _first_line(frame))
    return list(handlers.remaining(scope, frame.f_lineno)) if scope else []


@functools.cache
def _scope(tree: ast.Module, first: int) -> ast.AST | None:
    """The module, or the function that starts at this line. A lambda has none."""
    if not first:
        return tree
    functions = (node for node in ast.walk(tree) if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef))
    for node in functions:
        if min([node.lineno, *(each.lineno for each in node.decorator_list)]) == first:
            return node
    return None
