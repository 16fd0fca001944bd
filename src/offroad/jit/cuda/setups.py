"""Builds a setup.py's CUDAExtension for the CPU.

The result is a Python file with the library inside it. Python prefers a compiled module of the same name, so it
never shadows a real CUDA build, and setuptools installs it wherever that would have gone.
"""

import base64
import functools
import linecache
import os
import sys
import traceback
import zlib
from pathlib import Path
from types import ModuleType
from typing import Any

from offroad.jit.cuda import choices, cpu_kernels, features
from offroad.redirect import callers, target
from offroad.redirect.swaps import Function, Swaps

_FIRST_LINE = "# A CUDA extension that offroad built for the CPU. It loads only under `offroad run`.\n"
_MODULE = """\
from offroad.jit.cuda.installed import load

load(__name__, made_for={made_for!r}, is_optional={is_optional!r}, refusal={refusal!r}, packed={packed!r})
"""
_MARK = "_offroad_is_optional"
_TELLING = {"FORCE_CUDA": "1", "TORCH_CUDA_ARCH_LIST": "8.0"}


def patch(swaps: Swaps, module: ModuleType) -> None:
    swaps.wrap(module, "CUDAExtension", functools.partial(_marking, _tell_to_build(swaps)))
    command = vars(module).get("_BUILD_EXTENSION_CLASS") or module.BuildExtension
    swaps.wrap(command, "build_extensions", _building)
    swaps.wrap(command, "get_ext_filename", _naming)


def _tell_to_build(swaps: Swaps) -> bool:
    """A script that would leave its extension out is told to build it, as on any machine without a GPU."""
    files = (choices.file_of(frame) for frame, _ in traceback.walk_stack(sys._getframe()))
    script = next((file for file in files if os.path.basename(file) == "setup.py"), None)
    if script is None or "FORCE_CUDA" in os.environ or choices.build_is_forced() or target.kind() != "cpu":
        return False
    text = "".join(linecache.getlines(script))
    if "CUDAExtension" not in text or not ("FORCE_CUDA" in text or choices.chooses_by_toolkit(script)):
        return False
    if why := _why_not_told(os.path.dirname(os.path.abspath(script))):
        settings = " ".join(map("=".join, _TELLING.items()))
        print(
            f"offroad: {script} may leave out its CUDA kernels, and {why}; {settings} asks for them",
            file=sys.stderr,
        )
        return False
    os.environ.update(_TELLING)
    for name in _TELLING:
        swaps.on_undo(functools.partial(os.environ.pop, name, None))
    return True


def _why_not_told(folder: str) -> str | None:
    for path in cpu_kernels.files_of(folder):
        text = path.read_bytes()
        if cpu_kernels.are_in(text):
            return f"{path.name} has kernels for the CPU"
        for _, feature in features.scan(text.decode("latin-1")):
            return f"{path.name} uses {feature}"
    return None


def _marking(was_told: bool, original: Function) -> Function:
    def CUDAExtension(*args: Any, **kwargs: Any) -> Any:
        extension, frame = original(*args, **kwargs), callers.outside_torch()
        if target.kind() == "cpu" and not _runs_without_offroad(extension):
            setattr(extension, _MARK, was_told or (frame is not None and choices.is_optional(frame)))
        return extension

    return CUDAExtension


def _runs_without_offroad(given: Any) -> bool:
    extra = given.extra_compile_args
    flags = extra.get("nvcc", ()) if isinstance(extra, dict) else extra
    return cpu_kernels.nvcc_can_build(flags) and cpu_kernels.are_in_sources(
        filter(os.path.isfile, given.sources), [f"-I{folder}" for folder in given.include_dirs]
    )


def _naming(original: Function) -> Function:
    def get_ext_filename(self: Any, ext_name: str) -> Any:
        # setuptools asks both by the whole name and by its last part.
        names = {each.name: hasattr(each, _MARK) for each in self.distribution.ext_modules or ()}
        by_last_part = any(is_ours and name.endswith(f".{ext_name}") for name, is_ours in names.items())
        if names.get(ext_name, by_last_part):
            return os.path.join(*ext_name.split(".")) + ".py"
        return original(self, ext_name)

    return get_ext_filename


def _building(original: Function) -> Function:
    def build_extensions(self: Any) -> None:
        every = self.extensions
        for extension in every:
            if hasattr(extension, _MARK):
                _write(self, extension)
        self.extensions = [extension for extension in every if not hasattr(extension, _MARK)]
        try:
            if self.extensions or not every:
                original(self)
        finally:
            self.extensions = every

    return build_extensions


def _write(command: Any, given: Any) -> None:
    from offroad.jit.cuda import build, extension, loading
    from offroad.jit.cuda.features import Refusal

    name, path = command.get_ext_fullname(given.name), Path(command.get_ext_fullpath(given.name))
    package = command.get_finalized_command("build_py").get_package_dir(name.rpartition(".")[0])
    for taken in (path, Path(package, path.name)):
        if taken.exists() and not taken.read_bytes().startswith(_FIRST_LINE.encode()):
            raise RuntimeError(f"offroad cannot build {name} for the CPU, since that would replace {taken}")
    common = [
        *(f"-D{macro}" if value is None else f"-D{macro}={value}" for macro, value in given.define_macros),
        *(f"-U{macro}" for macro in given.undef_macros),
        *(f"-I{folder}" for folder in (*given.include_dirs, *(command.include_dirs or ()))),
    ]
    extra = given.extra_compile_args
    cxx, nvcc = (
        [*common, *(extra.get(key, ()) if isinstance(extra, dict) else extra)] for key in ("cxx", "nvcc")
    )
    link = [
        *map(str, given.extra_objects),
        *(f"-L{folder}" for folder in given.library_dirs if "offroad-cuda-" not in str(folder)),
        *(f"-l{library}" for library in given.libraries),
        *(f"-Wl,-rpath,{folder}" for folder in given.runtime_library_dirs),
        *given.extra_link_args,
    ]
    packed = refusal = ""
    try:
        library = build.library(extension.describe(name.rpartition(".")[2], given.sources, cxx, nvcc, link))
        packed = base64.b64encode(zlib.compress(library)).decode()
    except Refusal as why:
        refusal = str(why)
        print(f"{loading.refusal(name, why)}. Calling it will raise", file=sys.stderr)
    is_optional = getattr(given, _MARK) or bool(given.optional)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(
        _FIRST_LINE
        + _MODULE.format(made_for=build.made_for(), is_optional=is_optional, refusal=refusal, packed=packed)
    )
