"""Loads a built library, and reports what its kernels do."""

import ctypes
import hashlib
import tempfile
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from importlib.machinery import ExtensionFileLoader
from importlib.util import module_from_spec, spec_from_loader
from pathlib import Path
from types import ModuleType
from typing import Any, NoReturn

import torch

from offroad.base import process, report
from offroad.jit import cache
from offroad.jit.cuda.features import Refusal
from offroad.redirect import capture

# By kernel: its launches, those of them that took lockstep, and their seconds.
totals: dict[str, tuple[int, int, float]] = {}


def _before() -> int:
    return 0 if capture.recorder() else 1 if process.forked else torch.get_num_threads()


def _after(label: bytes, seconds: float, was_in_lockstep: int, warning: bytes = b"") -> int:
    kernel = label.decode(errors="replace")
    launches, in_lockstep, total = totals.get(kernel, (0, 0, 0.0))
    launches, in_lockstep, total = totals[kernel] = (
        launches + 1,
        in_lockstep + was_in_lockstep,
        total + seconds,
    )
    reason = (
        f"the CUDA kernel {kernel} took {total:.3f} s on the CPU, in {launches} launch{'es' * (launches > 1)}"
    )
    if in_lockstep:
        reason += f"; {in_lockstep} ran in lockstep, since its threads share memory without a barrier"
    report.event(f"redirect.extensions.{kernel}", "applied", reason, report.SLOW)
    if warning:
        message = f"offroad: the CUDA kernel {kernel} {warning.decode(errors='replace')}"
        warnings.warn(
            f"{message}. Any result that depends on that is undefined", RuntimeWarning, stacklevel=1
        )
    return launches


@contextmanager
def on_disk(library: bytes) -> Iterator[str]:
    key = hashlib.sha256(library).hexdigest()[:40]
    path = cache.find(key) or cache.keep(key, library)
    with tempfile.TemporaryDirectory(prefix="offroad-") as folder:
        handle = None
        with suppress(OSError):  # code may not run from the cache's file system
            handle = ctypes.CDLL(str(path)) if path else None
        if handle is None:
            (path := Path(folder, f"{key}.so")).write_bytes(library)
            try:
                handle = ctypes.CDLL(str(path))
            except OSError as error:
                raise Refusal(f"what was built cannot be loaded ({str(error).partition(': ')[2]})") from None
        # torch's own OpenMP runtime: a second one's threads would spin against its threads.
        parallel = getattr(ctypes.CDLL(torch._C.__file__), "GOMP_parallel", None)
        handle.offroad_connect(ctypes.py_object(_before), ctypes.py_object(_after), parallel)
        yield str(path)


def as_module(name: str, library: bytes) -> ModuleType:
    with on_disk(library) as path:
        loader = ExtensionFileLoader(name, path)
        spec = spec_from_loader(name, loader)
        assert spec is not None
        try:
            module = module_from_spec(spec)
        except ImportError as error:
            raise Refusal(f"what was built is no Python module ({error})") from None
        loader.exec_module(module)
        return module


def as_operators(library: bytes) -> str:
    with on_disk(library) as path:
        torch.ops.load_library(path)
        return path


def refusal(name: str, why: object) -> str:
    """The message, which also goes in the report."""
    reason = f"the CUDA extension {name} cannot run on the CPU: {why}"
    report.event(f"redirect.extensions.{name}", "skipped", reason, report.ATTENTION)
    return f"offroad: {reason}"


def refusing(name: str, why: object) -> ModuleType:
    """A module whose every function raises, so that a program which never calls it runs."""
    module, message = ModuleType(name), refusal(name, why)

    def refuse(*args: Any, **kwargs: Any) -> NoReturn:
        raise NotImplementedError(message)

    def __getattr__(attribute: str) -> Any:
        if attribute.startswith("__"):
            raise AttributeError(attribute)
        return refuse

    vars(module)["__getattr__"] = __getattr__
    return module
