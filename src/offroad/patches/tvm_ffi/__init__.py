"""Builds the CUDA C++ that a program gives to `tvm_ffi.cpp` for the CPU, as that of a torch extension is built."""

import functools
import inspect
import os
import shlex
import sys
from collections.abc import Callable
from importlib import import_module
from pathlib import Path
from types import FrameType
from typing import Any

from offroad.base import ledger
from offroad.base.patching import Patch, applying
from offroad.redirect import callers

Function = Callable[..., Any]

_FLAGS = ("extra_cflags", "extra_cuda_cflags", "extra_ldflags")

# By the path of each library that was built here.
_modules: dict[str, Any] = {}


def _is_ours_to_build(given: dict[str, Any]) -> bool:
    sources = given["sources"]
    if not any(
        str(each).endswith(".cu") for each in ([sources] if isinstance(sources, str) else sources or ())
    ):
        return False
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and callers.package(frame) in ("offroad", "tvm_ffi"):
        frame = frame.f_back
    if frame is None or not callers.runs_program(frame) or not ledger.is_applied("redirect"):
        return False
    from offroad.jit.cuda import loaders

    return given.get("backend") != "hip" and not given.get("output") and loaders.is_ours_to_build(frame)


def _build(given: dict[str, Any]) -> str:
    from offroad.jit.cuda import build, extension, loading
    from offroad.jit.cuda.features import Refusal
    from offroad.patches.tvm_ffi.calls import Module

    tvm_ffi, paths = import_module("tvm_ffi"), import_module("tvm_ffi.libinfo")
    folders = (
        paths.find_include_path(),
        paths.find_dlpack_include_path(),
        *(given["extra_include_paths"] or ()),
    )
    common = [
        "-include",
        str(Path(__file__).with_name("tensors.h")),
        *(f"-I{os.fspath(each)}" for each in folders),
    ]
    cxx, nvcc, link = (shlex.split(" ".join(given[name] or ())) for name in _FLAGS)
    link += [f"-L{Path(paths.find_libtvm_ffi()).parent}", "-ltvm_ffi"]
    sources = [given["sources"]] if isinstance(given["sources"], str) else given["sources"]
    try:
        if given.get("embed_cubin"):
            raise Refusal("it embeds code that is compiled for a GPU")
        library = build.library(extension.describe(given["name"], sources, common + cxx, common + nvcc, link))
        with loading.on_disk(library) as path:
            _modules[path] = Module(tvm_ffi.load_module(path), path)
    except Refusal as why:
        raise NotImplementedError(loading.refusal(given["name"], why)) from None
    return path


def _building(original: Function) -> Function:
    signature = inspect.signature(original)

    @functools.wraps(original)
    def build(*args: Any, **kwargs: Any) -> Any:
        given = signature.bind(*args, **kwargs).arguments
        return _build(given) if _is_ours_to_build(given) else original(*args, **kwargs)

    return build


def _loading(original: Function) -> Function:
    @functools.wraps(original)
    def load_module(path: Any, *args: Any, **kwargs: Any) -> Any:
        return _modules[path] if path in _modules else original(path, *args, **kwargs)

    return load_module


def rows(module: str) -> list[Patch]:
    reason = "the program's CUDA kernels are built for the CPU"
    return [
        Patch(module, "_build_impl", _building, reason, ("name", "sources", "extra_include_paths", *_FLAGS)),
        Patch(module, "load_module", _loading, reason),
    ]


apply = applying(rows)
