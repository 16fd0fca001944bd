"""Whether an importer needs a package that programs more often only look for, as they do for apex.

One that has its own way without the package keeps that way, since the stand-in has only a part of it.
"""

import ast
import sys
from types import FrameType
from typing import NamedTuple

from offroad import shims
from offroad.base import report
from offroad.catalog import libraries, stand_ins, versions
from offroad.redirect import callers, fallbacks, syntax


class Importer(NamedTuple):
    frame: FrameType | None  # None if there is only offroad
    modules: list[str]  # those that it waits for, innermost first; `find_spec` waits for none of its own
    only_looks: bool


def importer() -> Importer:
    frame: FrameType | None = sys._getframe(1)
    modules, only_looks = [], False
    while frame is not None and callers.package(frame) in ("offroad", "importlib", "_frozen_importlib"):
        only_looks |= frame.f_globals["__name__"] == "importlib.util"
        if frame.f_code.co_name == "_find_and_load":
            modules.append(frame.f_locals["name"])
        frame = frame.f_back
    return Importer(frame, modules, only_looks)


def own_way(frame: FrameType) -> ast.ExceptHandler | None:
    """The handler with which this frame would carry on after a failed import."""
    # These try each import of a model's remote code, only to name the missing ones in an error.
    if frame.f_globals.get("__name__") in libraries.CHECKING_IMPORTS:
        return None
    return fallbacks.import_handler(frame) or _callers_way(frame)


def _callers_way(frame: FrameType) -> ast.ExceptHandler | None:
    """A function may only import, and leave the `try` to its caller. A catch-all there is for something else."""
    caller = frame.f_back
    if caller is None or frame.f_code.co_name == "<module>":
        return None
    handler = fallbacks.import_handler(caller)
    caught = ast.unparse(handler.type) if handler and handler.type else ""
    return handler if "ImportError" in caught or "ModuleNotFoundError" in caught else None


def _leaves_nothing(frame: FrameType, handler: ast.ExceptHandler) -> bool:
    """Whether it imports a layer that we have, and without it would only complain or hold None."""
    nodes = (
        node
        for node in ast.walk(fallbacks.tree_of(callers.file_of(frame)))
        if isinstance(node, ast.ImportFrom) and node.lineno == frame.f_lineno
    )
    return any("." in (node.module or "") and shims.source_file(node.module or "") for node in nodes) and all(
        syntax.is_report(each) or (isinstance(each, ast.Assign) and ast.unparse(each.value) == "None")
        for each in handler.body
    )


def is_needed(name: str) -> bool:
    """For an absent top-level module. A `try` around the import of the importer is for something else."""
    record = stand_ins.BY_MODULE[name]
    frame, _, only_looks = importer()
    if frame is None or callers.package(frame) == "torch":  # which imports for the code that it compiles
        return True
    handler = None if only_looks else own_way(frame)
    if handler is None and not only_looks:
        return True
    if not callers.runs_program(frame):
        return False
    if versions.is_asked_for(record.distribution) or (handler and _leaves_nothing(frame, handler)):
        return True
    reason = (
        f"{callers.file_of(frame)}:{frame.f_lineno} has its own way without {name}, so offroad does not stand in "
        f"there; with `--as {record.distribution}=={record.version}` it does"
    )
    report.event(
        f"{name} (optional)", "skipped", reason, "" if callers.is_installed(frame) else report.ATTENTION
    )
    return False
