"""Gets the program's source to the rewriter as it loads. This runs at interpreter start.

Python loads and caches the original bytecode as ever. The rewritten code lives only in memory.
"""

from __future__ import annotations

import os
import sys
from importlib.machinery import SourceFileLoader

from offroad import _state
from offroad.redirect import callers

TYPE_CHECKING = False
if TYPE_CHECKING:
    from types import CodeType, FrameType, ModuleType
    from typing import Any

_original_get_code: Any = None


def command() -> str:
    """The source given to `python -c`, if any."""
    arguments = sys.orig_argv
    return arguments[arguments.index("-c") + 1] if "-c" in arguments[:-1] else ""


def _rewritten(source: bytes, filename: str) -> CodeType | None:
    if b"cuda" not in source or not _state.active or _state.device == "cuda":
        return None
    from offroad.redirect import rewrite

    return rewrite.compiled(source, filename)


def _read(path: str) -> bytes:
    try:
        if not os.path.isfile(path):  # reading a pipe would take the script from Python
            return b""
        with open(path, "rb") as file:
            return file.read()
    except OSError:
        return b""


def _get_code(loader: SourceFileLoader, name: str) -> Any:
    code = _original_get_code(loader, name)
    # A subclass may compile in its own way, as type checkers' import hooks do.
    if type(loader) is SourceFileLoader and callers.is_program(name or loader.name):
        return _rewritten(_read(loader.path), loader.path) or code
    return code


def start(before_main: bool) -> None:
    global _original_get_code
    if _original_get_code is not None:
        return
    _original_get_code = SourceFileLoader.get_code
    SourceFileLoader.get_code = _get_code  # type: ignore[method-assign, assignment]
    if before_main and not sys.flags.inspect and sys.getprofile() is None:
        _watch_main()


def stop() -> None:
    global _original_get_code
    if vars(SourceFileLoader).get("get_code") is _get_code:
        del SourceFileLoader.get_code
        if SourceFileLoader.get_code is not _original_get_code:
            SourceFileLoader.get_code = _original_get_code  # type: ignore[method-assign]
        _original_get_code = None
    runpy: Any = sys.modules.get("runpy")
    if runpy is not None and runpy._get_code_from_file.__module__ == __name__:
        runpy._get_code_from_file = runpy._get_code_from_file.__wrapped__


def apply(runpy: ModuleType, late: bool) -> None:
    """A spawned worker runs the main script again, with `runpy.run_path`."""
    original = runpy._get_code_from_file
    if original.__module__ == __name__:
        return

    def get_code(*args: Any) -> Any:
        found = original(*args)
        code = found[0] if isinstance(found, tuple) else found  # a pair before Python 3.12
        code = _rewritten(_read(args[-1]), code.co_filename) or code
        return (code, *found[1:]) if isinstance(found, tuple) else code

    get_code.__wrapped__ = original  # type: ignore[attr-defined]
    runpy._get_code_from_file = get_code  # type: ignore[attr-defined]


def _watch_main() -> None:
    """Python compiles the main script in C, with no hook. One with gates is taken over as it starts."""
    first = sys.argv[0] if sys.argv else ""
    source = os.fsencode(command()) if first == "-c" else _read(first)
    if _rewritten(source, first) is None:
        return

    def on_event(frame: FrameType, event: str, _: object) -> None:
        if event == "call" and frame.f_back is None and frame.f_globals.get("__name__") == "__main__":
            sys.setprofile(None)
            if code := _rewritten(source, frame.f_code.co_filename):
                sys.call_tracing(_run_main, (code, frame.f_globals))  # lets debuggers and profilers work

    sys.setprofile(on_event)


def _run_main(code: CodeType, namespace: dict[str, Any]) -> None:
    """Ends by raising, so that the original code never runs."""
    try:
        exec(code, namespace)
    except SystemExit:
        raise
    except BaseException as error:
        assert error.__traceback__ is not None
        show, own = sys.excepthook, error.__traceback__.tb_next  # without the frames that led here
        sys.excepthook = lambda kind, value, _: show(kind, value.with_traceback(own), own)
        raise
    raise SystemExit
