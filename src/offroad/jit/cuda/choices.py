"""Whether a program has a way without its extension. That way is far faster than CUDA kernels on a CPU."""

import ast
import functools
import os
from collections.abc import Collection
from types import FrameType

from offroad.base import report
from offroad.redirect import callers, fallbacks, handlers, syntax


def file_of(frame: FrameType) -> str:
    """setuptools runs a setup.py as a string."""
    file = callers.file_of(frame)
    return frame.f_globals.get("__file__", file) if file == "<string>" else file


def has_own_path(frames: list[FrameType], errors: Collection[str]) -> bool:
    """Whether one of these frames catches the failure and carries on."""
    if (found := fallbacks.catcher(frames, errors, file_of)) is None:
        return False
    frame, guard, handler = found
    if not _carries_on(frame, frames.index(frame), fallbacks.tree_of(file_of(frame)), guard, handler):
        return False
    where = f"{file_of(frame)}:{frame.f_lineno}"
    reason = f"{where} has its own way without its CUDA extension, so offroad does not supply that"
    report.event(f"redirect.extensions.{where}", "skipped", reason, report.ATTENTION)
    return True


def _carries_on(
    frame: FrameType, depth: int, tree: ast.Module, guard: handlers.Guard, handler: ast.ExceptHandler
) -> bool:
    if handlers.is_for_memory(handler):
        return False
    if not handlers.only_reports(handler):
        return True
    later = [each for each in guard.body if each.lineno > frame.f_lineno and not syntax.is_report(each)]
    loses_work = any(isinstance(node, ast.Call) for each in later for node in ast.walk(each))
    if handlers.assigned(handler) and not loses_work:
        return True
    # The handler only logs. The program carries on if it lacks nothing that the `try` would have given it.
    names = {name.partition(".")[0] for name in handlers.results(guard, tree, tree)}
    values = frame.f_globals | dict(frame.f_locals)
    if any(values.get(name) is False for name in names):  # a flag guards the rest
        return True
    imported = [
        each for node in guard.body if isinstance(node, ast.Import | ast.ImportFrom) for each in node.names
    ]
    used = {node.id for node in ast.walk(tree) if isinstance(node, ast.Name)}
    names |= used & {each.asname or each.name.partition(".")[0] for each in imported}
    if not names <= values.keys():
        return False
    return bool(names) or (depth == 0 and not loses_work) or isinstance(guard.body[-1], ast.Return)


@functools.cache
def chooses_by_toolkit(filename: str) -> bool:
    """Whether the file tests CUDA_HOME, other than to give up without it."""
    tree = fallbacks.tree_of(filename)
    names = {"CUDA_HOME"}
    tests: list[ast.AST] = []
    gates: set[ast.AST] = set()
    for node in ast.walk(tree):
        if isinstance(node, ast.Assert) or (
            isinstance(node, ast.If) and (syntax.raised_by(node.body) or syntax.raised_by(node.orelse))
        ):
            gates.update(ast.walk(node.test))
        elif isinstance(node, ast.If | ast.IfExp):
            tests.append(node.test)
        elif isinstance(node, ast.Compare | ast.BoolOp) or syntax.last_name(node) == "bool":
            tests.append(node)
        elif isinstance(node, ast.Return) and syntax.last_name(node.value) == "CUDA_HOME":
            tests.append(node)  # its caller may test it
        elif isinstance(node, ast.Assign) and syntax.last_name(node.value) == "CUDA_HOME":
            names.update(map(syntax.last_name, node.targets))
        elif isinstance(node, ast.alias) and node.name == "CUDA_HOME":
            names.add(node.asname or node.name)
    parts = (part for test in tests for part in ast.walk(test))
    return any(syntax.last_name(part) in names and part not in gates for part in parts)


def build_is_forced() -> bool:
    """These are how setup scripts are told to build for a GPU that is not there."""
    return bool(os.environ.get("TORCH_CUDA_ARCH_LIST")) or os.environ.get("FORCE_CUDA") == "1"


def _rescues(frame: FrameType) -> list[ast.ExceptHandler]:
    guards = handlers.guards(fallbacks.tree_of(file_of(frame)))
    caught = (guard.handler_of(("OSError",)) for guard in guards if frame.f_lineno in guard.lines)
    return [handler for handler in caught if handler is not None and not syntax.raised_by(handler.body)]


def is_optional(frame: FrameType) -> bool:
    """Whether a setup script would have carried on had this call of CUDAExtension failed."""
    return bool(_rescues(frame))


def builds_its_own(frame: FrameType) -> bool:
    """Whether it would then have built an extension that is written for the CPU."""
    return any("CppExtension" in ast.unparse(handler) for handler in _rescues(frame))
