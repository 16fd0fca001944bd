"""What is to be built: an extension's sources and flags, as its loader gave them."""

import functools
import os
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

from offroad.jit.cuda.features import Refusal

_INCLUDE = re.compile(rb'^[ \t]*#[ \t]*include[ \t]*["<]([^">\n]+)', re.MULTILINE)
_TORCH = re.compile(r"(torch|ATen|c10|THC|pybind11)/.*|Python\.h")
_FLAG = re.compile(
    r"(-D|-U|-I|-isystem|-include|--define-macro|--include-path|--pre-include)=?(.*)", re.DOTALL
)
_LONG = {"--define-macro": "-D", "--include-path": "-I", "-isystem": "-I", "--pre-include": "-include"}
_RELOCATABLE = re.compile(r"-dc|-dlink|-?-(rdc|relocatable-device-code)(=true)?")
_CUDA_LIBRARY = re.compile(r"-l(cu(da|dart|blas|dnn|rand|fft|sparse|solver)\w*|nv\w+|\w+_cuda)")
# torch gives these to nvcc, and programs test them.
_TORCHS_OWN = ("HALF_OPERATORS", "HALF_CONVERSIONS", "BFLOAT16_CONVERSIONS", "HALF2_OPERATORS")


@dataclass(frozen=True)
class Unit:
    """One source file, and the flags that say what it means. The others only tune a GPU's code."""

    path: Path
    directives: tuple[str, ...]
    folders: tuple[Path, ...]

    @property
    def is_cuda(self) -> bool:
        return self.path.suffix in (".cu", ".cuh")

    @functools.cached_property
    def files(self) -> dict[Path, bytes]:
        """The program's that it may include, whatever the macros say. Its own text ends with its directives."""
        files = {self.path: self.path.read_bytes() + "\n".join(("", *self.directives)).encode()}
        pending = [self.path]
        for path in pending:
            for name in _included_by(files[path]):
                for found in ((folder / name).resolve() for folder in (path.parent, *self.folders)):
                    if found not in files and found.is_file():
                        files[found] = found.read_bytes()
                        pending.append(found)
        return files

    @functools.cached_property
    def needs_torch(self) -> bool:
        return any(_TORCH.fullmatch(name) for text in self.files.values() for name in _included_by(text))


def _included_by(text: bytes) -> Iterator[str]:
    return map(os.fsdecode, _INCLUDE.findall(text))


@dataclass(frozen=True)
class Extension:
    name: str  # of its module, without the package
    units: tuple[Unit, ...]
    link: tuple[str, ...]

    @property
    def texts(self) -> list[bytes]:
        return [text for unit in self.units for text in unit.files.values()]


def describe(
    name: str, sources: Iterable[str], cxx: list[str], nvcc: list[str], link: Iterable[str]
) -> Extension:
    if flag := next(filter(_RELOCATABLE.fullmatch, nvcc), None):
        raise Refusal(f"it links device code across files ({flag}), which offroad does not do")
    nvcc = [*(f"-D__CUDA_NO_{each}__" for each in _TORCHS_OWN), *nvcc]
    paths = dict.fromkeys(Path(source).resolve() for source in sources)
    units = (unit(path, nvcc if path.suffix in (".cu", ".cuh") else cxx) for path in paths)
    return Extension(name, tuple(units), tuple(flag for flag in link if not _CUDA_LIBRARY.fullmatch(flag)))


def _pairs(flags: list[str]) -> Iterator[tuple[str, str]]:
    words = iter(flags)
    for word in words:
        if match := _FLAG.fullmatch(word):
            yield _LONG.get(match[1], match[1]), match[2] or next(words, "")


def unit(path: Path, flags: list[str]) -> Unit:
    directives, folders = [], []
    for flag, value in _pairs(flags):
        name, equals, definition = value.partition("=")
        if flag == "-I":
            # Neither a real toolkit's headers nor torch's are the program's.
            if not any(Path(value, each).exists() for each in ("cuda_runtime.h", "ATen", "torch/all.h")):
                folders.append(Path(value).resolve())
        elif flag == "-include":
            directives.append(f'#include "{os.path.abspath(value) if os.path.exists(value) else value}"')
        elif name not in ("_GLIBCXX_USE_CXX11_ABI", "Py_LIMITED_API"):  # the shared header has settled these
            directives.append(f"#undef {name.partition('(')[0]}")
            directives += [f"#define {name} {definition if equals else 1}"] * (flag == "-D")
    return Unit(path, tuple(directives), tuple(folders))
