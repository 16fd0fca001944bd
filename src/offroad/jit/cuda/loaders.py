"""Takes over torch.utils.cpp_extension for CUDA sources, and answers the questions that loaders ask."""

import atexit
import dataclasses
import functools
import inspect
import os
import re
import shlex
import shutil
import sys
import tempfile
import warnings
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path
from types import FrameType, ModuleType
from typing import Any

import torch

from offroad.base import ledger, options
from offroad.jit.cuda import choices, cpu_kernels
from offroad.redirect import callers, fallbacks, target
from offroad.redirect.swaps import Function, Swaps

REASON = "the program's CUDA extensions are built for the CPU"

_FAILURES = ("OSError", "EnvironmentError", "RuntimeError")
_LIBRARY = re.compile(rb"\b(?:STABLE_)?TORCH_LIBRARY\(\s*([a-z_]\w*)")
_NVCC = """\
#!/bin/sh
case "$1" in -V|--version)
  echo "nvcc: offroad's stand-in, which compiles nothing"
  echo "Cuda compilation tools, release 12.4, V12.4.0"
  exit 0
esac
echo "offroad: there is no nvcc; only extensions that torch.utils.cpp_extension builds run on the CPU" >&2
exit 1
"""

# By name: each version that has been loaded.
_loaded: dict[str, dict[object, Any]] = {}


def patch(swaps: Swaps) -> None:
    from offroad.jit.cuda import setups

    module = sys.modules["torch.utils.cpp_extension"]
    swaps.wrap(module, "_jit_compile", _compiling)
    swaps.wrap(module, "_get_cuda_arch_flags", _answering_architectures)
    swaps.wrap(module, "_join_cuda_home", _joining)
    setups.patch(swaps, module)
    module.__class__ = _WithToolkit
    swaps.on_undo(lambda: setattr(module, "__class__", ModuleType))


def is_ours_to_build(frame: FrameType | None) -> bool:
    """False also where the program has a way of its own, which it then takes as it would without offroad."""
    return (
        frame is not None
        and target.enabled
        and target.kind() == "cpu"
        and not choices.has_own_path(list(fallbacks.own_frames(frame)), _FAILURES)
    )


@functools.cache
def _toolkit() -> str:
    folder, owner = Path(tempfile.mkdtemp(prefix="offroad-cuda-")), os.getpid()
    atexit.register(lambda: shutil.rmtree(folder, ignore_errors=True) if os.getpid() == owner else None)
    for name in ("bin", "include", "lib64"):
        (folder / name).mkdir()
    (folder / "bin/nvcc").write_text(_NVCC)
    (folder / "bin/nvcc").chmod(0o700)
    return str(folder)


class _WithToolkit(ModuleType):
    """Only the program finds a CUDA_HOME, and not where it would choose a slower way by it."""

    @property
    def CUDA_HOME(self) -> Any:
        truth, frame = vars(self)["CUDA_HOME"], sys._getframe(1)
        if truth is not None or not callers.runs_program(frame) or target.kind() != "cpu":
            return truth
        is_choosing = choices.chooses_by_toolkit(choices.file_of(frame)) and not choices.build_is_forced()
        return None if is_choosing else _toolkit()

    @CUDA_HOME.setter
    def CUDA_HOME(self, value: Any) -> None:
        vars(self)["CUDA_HOME"] = value


def _joining(original: Function) -> Function:
    """For `include_paths("cuda")` and CUDAExtension."""

    def join(*paths: str) -> Any:
        try:
            return original(*paths)
        except OSError:
            frame = callers.outside_torch()
            if frame is not None and sys._getframe(2).f_code.co_name == "CUDAExtension":
                is_ours = target.kind() == "cpu" and not choices.builds_its_own(frame)
            else:
                is_ours = is_ours_to_build(frame)
            if not is_ours:
                raise
            return os.path.join(_toolkit(), *paths)

    return join


def _answering_architectures(original: Function) -> Function:
    def flags(*args: Any, **kwargs: Any) -> Any:
        is_told = cpu_kernels.nvcc_can_build()
        if not is_told and callers.program_is_calling() and is_ours_to_build(sys._getframe(1)):
            return ["-gencode=arch=compute_80,code=sm_80"]
        return original(*args, **kwargs)

    return flags


def _compiling(original: Function) -> Function:
    signature = inspect.signature(original)

    def compile_(*args: Any, **kwargs: Any) -> Any:
        given = signature.bind(*args, **kwargs).arguments
        sources = [os.fspath(source) for source in given["sources"]]
        needs_cuda = given["with_cuda"] or any(source.endswith((".cu", ".cuh")) for source in sources)
        if not needs_cuda or given["is_standalone"] or not target.enabled or target.kind() != "cpu":
            return original(*args, **kwargs)
        if is_ours_to_build(callers.outside_torch()):
            if _runs_without_offroad(given, sources):
                with suppress(OSError, RuntimeError, ImportError):  # then it does not, after all
                    built = original(*args, **kwargs)
                    _warn_once_cuda_is_asked_for(given["name"])
                    return built
            target.claim(_FAILURES)
            return _load(given, sources)
        try:
            return original(*args, **kwargs)
        except (OSError, RuntimeError) as error:
            if len(error.args) == 1:
                error.args = (f"{error} {_why_left(sources)}",)
            raise

    return compile_


def _include_flags(given: dict[str, Any]) -> list[str]:
    return [f"-I{os.fspath(folder).strip()}" for folder in given["extra_include_paths"] or ()]


def _runs_without_offroad(given: dict[str, Any], sources: list[str]) -> bool:
    return (
        not (target.claimed and options.device == "auto")
        and cpu_kernels.nvcc_can_build(given["extra_cuda_cflags"] or ())
        and cpu_kernels.are_in_sources(sources, _include_flags(given))
    )


def _warn_once_cuda_is_asked_for(name: str) -> None:
    def warn() -> None:
        message = (
            f"offroad: nvcc built the extension {name}, since it has kernels for the CPU. Its CUDA kernels do not run "
            "here, and a function that has only those gives no valid result"
        )
        warnings.warn(message, RuntimeWarning, stacklevel=1)

    warn() if target.claimed else target.on_claim.append(warn)


def _why_left(sources: list[str]) -> str:
    from offroad.jit.cuda import features

    uses = (
        f" It uses {feature} at {source}:{line}, which offroad does not run."
        for source in filter(os.path.isfile, sources)
        for line, feature in features.scan(Path(source).read_text("latin-1"))
    )
    return f"(offroad did not build it for the CPU, since the program catches this error.{next(uses, '')})"


def _load(given: dict[str, Any], sources: list[str]) -> Any:
    from offroad.jit.cuda import build, extension, loading
    from offroad.jit.cuda.features import Refusal

    def flags(argument: str) -> list[str]:
        return shlex.split(" ".join(given[argument] or ()))  # torch gives them to a shell

    name, is_module = given["name"], given["is_python_module"]
    folders = _include_flags(given)
    recipe = (
        sources,
        flags("extra_cflags") + folders,
        flags("extra_cuda_cflags") + folders,
        flags("extra_ldflags"),
    )
    versions = _loaded.setdefault(name, {})
    namespaces: set[str] = set()
    try:
        described = extension.describe(name, *recipe)
        namespaces = {each.decode() for text in described.texts for each in _LIBRARY.findall(text)}
        for namespace in namespaces:
            ledger.undo_within(f"redirect.extensions.torch.ops.{namespace}")
        if (key := repr((described.texts, described.link, is_module))) not in versions:
            unique = f"{name}_v{len(versions)}" if versions else name  # as torch names them
            library = build.library(dataclasses.replace(described, name=unique))
            versions[key] = loading.as_module(unique, library) if is_module else loading.as_operators(library)
        result = versions[key]
    except Refusal as why:
        # Its operators wait for their first call too, unless their namespace has other operators.
        namespaces -= vars(torch.ops).keys()
        if not (is_module or namespaces):
            raise NotImplementedError(loading.refusal(name, why)) from None
        result = loading.refusing(name, why)
        for namespace in namespaces:
            undo = ledger.swap(torch.ops, namespace, result)
            ledger.record(f"redirect.extensions.torch.ops.{namespace}", "applied", "it is refused", undo)
        warnings.warn(f"{loading.refusal(name, why)}. Calling it will raise", RuntimeWarning, stacklevel=4)
    # Some loaders go on to import it by its name.
    if is_module and name.isidentifier() and name not in sys.modules and find_spec(name) is None:
        sys.modules[name] = result
    return result
