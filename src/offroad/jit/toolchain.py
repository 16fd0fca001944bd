"""Builds C++ for this CPU with the machine's own compiler, and loads it."""

import ctypes
import functools
import hashlib
import os
import platform
import re
import shlex
import shutil
import subprocess
import tempfile
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from offroad.jit import cache

_MOST_SECONDS = 300
_ERROR = re.compile(r"undefined reference.*|^.*error:.*|^.*ld: .*[^:\n]$", re.MULTILINE)
_FOR_THIS_CPU = "-march=native" if platform.machine().lower() in ("x86_64", "amd64") else "-mcpu=native"


class BuildError(Exception):
    """There is no compiler, or it failed."""

    def __init__(self, why: str, output: str = "") -> None:
        super().__init__(why)
        self.output = output


@functools.cache
def compiler() -> tuple[str, ...]:
    """The command, which is empty if there is none."""
    named = tuple(shlex.split(os.environ.get("CXX", "")))
    choices = [named] if named else [("c++",), ("g++",), ("clang++",)]
    return next((each for each in choices if os.name == "posix" and shutil.which(each[0])), ())


def why_absent() -> str | None:
    if compiler():
        return None
    named = os.environ.get("CXX")
    return f"there is no C++ compiler ({f'CXX names {named}' if named else 'install g++ or clang'})"


@functools.cache
def gcc() -> tuple[str, ...]:
    """The command of GCC 11 or later, which is empty if there is none."""
    for command in (compiler(), ("g++",)):
        with suppress(BuildError):
            version = run("-E", "-P", "-xc++", "-", source="__GNUC__ __clang__", command=command).split()
            if version[1:] == ["__clang__"] and version[0].isdigit() and int(version[0]) >= 11:
                return command
    return ()


def run(*arguments: str, source: str = "", command: Sequence[str] = (), seconds: int = _MOST_SECONDS) -> str:
    if not command and (why := why_absent()):
        raise BuildError(why)
    try:
        done = subprocess.run(
            [*(command or compiler()), *arguments],
            input=source,
            capture_output=True,
            text=True,
            errors="replace",
            timeout=seconds,
            env=os.environ | {"LC_ALL": "C"},  # its messages are read
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        raise BuildError(f"the C++ compiler did not finish ({type(error).__name__})") from None
    if done.returncode:
        errors = _ERROR.findall(done.stderr)
        raise BuildError(
            f"the C++ compiler failed ({errors[0][:400] if errors else f'exit {done.returncode}'})",
            done.stderr,
        )
    return done.stdout


@functools.cache
def identity() -> str:
    """The compiler's own macros name its version, and each of this CPU's instruction sets."""
    return "\n".join(sorted(run(_FOR_THIS_CPU, "-dM", "-E", "-xc++", "-").splitlines()))


def load(source: str, flags: Sequence[str]) -> ctypes.CDLL:
    key = hashlib.sha256(repr((source, flags, compiler(), identity())).encode()).hexdigest()[:40]
    if kept := cache.find(key):
        with suppress(OSError):  # it was evicted just now, or code may not run from that file system
            return ctypes.CDLL(str(kept))
    try:
        with tempfile.TemporaryDirectory(prefix="offroad-") as folder:
            built = Path(folder, f"{key}.so")
            run(
                _FOR_THIS_CPU,
                "-shared",
                "-fPIC",
                "-pipe",
                *flags,
                "-o",
                str(built),
                "-xc++",
                "-",
                "-lm",
                source=source,
            )
            if kept := cache.keep(key, built.read_bytes()):
                with suppress(OSError):
                    return ctypes.CDLL(str(kept))
            return ctypes.CDLL(str(built))
    except OSError as error:
        raise BuildError(f"built code cannot be loaded ({error})") from None
