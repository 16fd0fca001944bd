"""Whether an extension runs here without offroad: nvcc can build it, and it has kernels of its own for the CPU."""

import os
import re
from collections.abc import Iterable, Iterator
from pathlib import Path

from offroad.jit.cuda.tokens import Source

_NOT_CODE = re.compile(r'("(?:\\.|[^"\\\n])*")|//.*|/\*(?s:.*?)\*/|^[ \t]*#(?:.*\\\n)*.*', re.MULTILINE)
_NAMED_FOR_THE_CPU = re.compile(r"(?!.*(to|is|check)_?cpu).*cpu.*", re.IGNORECASE)
_GIVES_UP = re.compile(r"\{?(throw|\w*(ERROR|THROW)\w*\(|\w+\((false|0)\b|(std::)?(cerr|f?printf)|\}|$)")
_DEVICE, _HOST = {"is_cuda", "kCUDA", "CUDA"}, {"is_cpu", "kCPU", "CPU"}
_SUFFIXES = (".cu", ".cuh", ".cpp", ".cc", ".h", ".hpp")


def nvcc_can_build(flags: Iterable[str] = ()) -> bool:
    """Without a GPU, torch must also be told which one to build for."""
    import torch.utils.cpp_extension

    home = vars(torch.utils.cpp_extension)["CUDA_HOME"]
    is_told = os.environ.get("TORCH_CUDA_ARCH_LIST", "") not in ("", "native")
    return bool(home) and Path(home, "bin/nvcc").exists() and (is_told or any("arch" in f for f in flags))


def are_in_sources(sources: Iterable[str], flags: list[str]) -> bool:
    from offroad.jit.cuda import extension

    units = (extension.unit(Path(source).resolve(), flags) for source in sources)
    return any(are_in(text) for unit in units for text in unit.files.values())


def files_of(folder: str) -> Iterator[Path]:
    """A project's C++, without that of an environment inside it."""
    for parent, folders, names in os.walk(folder):
        folders[:] = [each for each in folders if not Path(parent, each, "bin/python").exists()]
        yield from filter(Path.is_file, (Path(parent, name) for name in names if name.endswith(_SUFFIXES)))


def are_in_folder(folder: str) -> bool:
    return any(are_in(path.read_bytes()) for path in files_of(folder))


def are_in(text: bytes) -> bool:
    s = Source(_NOT_CODE.sub(lambda match: match[1] or "", text.decode("latin-1")))
    for i, word in enumerate(s.words):
        if s[i + 1] != "(":
            continue
        end = s.after(i + 1)
        inside = set(s.words[i + 1 : end])
        if (
            ((word == "impl" or word.endswith("_IMPL")) and inside & _HOST)
            or (word in ("is_cuda", "is_cpu") and s[end] == "?")
            or (_NAMED_FOR_THE_CPU.fullmatch(word) and s[end] == "{" and _works(s, end))
            or (word == "if" and inside & (_DEVICE | _HOST) and _branches_to_one(s, inside, end))
        ):
            return True
    return False


def _branches_to_one(s: Source, test: set[str], body: int) -> bool:
    end = s.after(body) if s[body] == "{" else next((i + 1 for i in s.walk(body) if s[i] == ";"), body)
    has_else = s[end] == "else"
    if not (has_else or "return" in s.words[body:end]):
        return False
    is_for_the_cpu = bool(test & _HOST) != bool(test & {"!", "!="})
    return _works(s, body if is_for_the_cpu else end + has_else)


def _works(s: Source, start: int) -> bool:
    return not _GIVES_UP.match("".join(s.words[start : start + 6]))
