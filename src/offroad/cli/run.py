"""`offroad run`: becomes the program, so its exit code, signals and streams are its own."""

import os
import re
import shutil
import signal
import site
import subprocess
import sys
import sysconfig
from collections.abc import Mapping
from typing import Any

from offroad.base import process
from offroad.hooks import boot

_PYTHON = re.compile(r"python[\d.]*t?(\.exe)?")


def main(program: list[str], options: Mapping[str, Any]) -> int:
    try:
        boot.export(options)
    except (RuntimeError, ValueError) as error:
        return _fail(str(error), 2)
    command = _command(program)
    if command is None:
        return _fail(f"{program[0]}: no such script or command", 127)

    python = _interpreter(command[0])
    if python is not None and not _starts_offroad(python):
        if python == sys.executable:
            return _fail("offroad.pth is not in this Python's site-packages; install offroad with pip", 2)
        print(
            f"offroad: not active in {program[0]}, since its Python, {python}, lacks offroad", file=sys.stderr
        )

    if os.name == "nt":  # exec there starts a new process and returns at once
        if options.get("report"):
            os.environ[process.REPORT] = process.UNCLAIMED
        signal.signal(signal.SIGINT, lambda *_: None)
        return subprocess.call(command)
    # Python ignores these two, and the program would inherit that.
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)
    signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
    try:
        os.execv(command[0], command)
    except OSError as error:
        return _fail(f"cannot run {program[0]}: {error.strerror}", 126)


def _fail(message: str, code: int) -> int:
    print(f"offroad: {message}", file=sys.stderr)
    return code


def _command(program: list[str]) -> list[str] | None:
    first, *rest = program
    if first in ("pip", "pip3"):
        return [sys.executable, "-m", "pip", *rest]
    if first.startswith(("-m", "-c")) or first.endswith((".py", ".pyw", ".pyz")):
        return [sys.executable, *program]
    # Our own scripts folder comes last, for an environment that has not been activated.
    search = os.pathsep.join([*os.get_exec_path(), sysconfig.get_path("scripts")])
    if found := shutil.which(first, path=search):
        return [found, *rest]
    return [sys.executable, *program] if os.path.exists(first) else None


def _interpreter(executable: str) -> str | None:
    """The Python that an executable is, or that its first line names."""
    if executable == sys.executable or _PYTHON.fullmatch(os.path.basename(executable)):
        return executable
    try:
        with open(executable, "rb") as file:
            line = os.fsdecode(file.readline(512))
    except OSError:
        return None
    words = line[2:].split() if line.startswith("#!") else []
    return next((shutil.which(word) for word in words if _PYTHON.fullmatch(os.path.basename(word))), None)


def _starts_offroad(python: str) -> bool:
    is_ours = os.path.dirname(python) == os.path.dirname(sys.executable) and os.path.samefile(
        python, sys.executable
    )
    if is_ours and any(
        os.path.exists(os.path.join(folder, "offroad.pth")) for folder in site.getsitepackages()
    ):
        return True
    probe = [python, "-c", "import sys; sys.exit('offroad.hooks.boot' not in sys.modules)"]
    return subprocess.run(probe, stdin=subprocess.DEVNULL, capture_output=True, check=False).returncode == 0
