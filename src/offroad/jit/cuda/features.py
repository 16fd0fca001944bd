"""The parts of CUDA that do not run on the CPU. The build and `doctor` both ask here."""

import re
from collections.abc import Iterator

from offroad.jit.cuda.tokens import Source

PTX = "inline PTX"
# These are the standard library's, and all that there is of Thrust.
THRUSTS_TUPLES = ("pair", "make_pair", "tuple", "make_tuple", "get", "tie")

# A feature, the names that use it, and the headers that are of no use without it.
_REFUSED = (
    ("tensor cores (wmma)", r"wmma", r"(crt/)?mma\.h"),
    ("CUTLASS", r"cutlass|cute", r"(cutlass|cute)/.*"),
    ("cuBLAS", r"cublas[A-Z]\w*|getCurrentCUDABlas\w*", r"cublas.*"),
    ("cuDNN", r"cudnn[A-Z]\w*", r"cudnn.*"),
    ("cuFFT", r"cufft[A-Z]\w*", r"cufft.*"),
    # A state that is never drawn from does no harm.
    ("cuRAND", r"curand(?!State|_init)(?:[A-Z_]\w*|4)?", r"curand.*"),
    ("cuSPARSE or cuSOLVER", r"cu(?:sparse|solver)[A-Z]\w*", r"cu(sparse|solver).*"),
    ("NCCL", r"nccl[A-Z]\w*", r"nccl\.h"),
    ("Thrust", r"thrust", r"thrust/.*"),
    ("textures", r"tex[123]D\w*|cudaTextureObject_t", r"texture_.*"),
    ("fp8 types", r"__nv_fp8\w*", r"cuda_fp8\.h"),
    ("a cooperative launch", r"cudaLaunchCooperativeKernel", r""),
)
_NAMESPACES = ("wmma", "cutlass", "cute", "thrust")
# A match's group gives its row, so no row may have a group of its own.
_NAMES = re.compile("|".join(f"({names})" for _, names, _ in _REFUSED))


class Refusal(Exception):
    """An extension cannot be built for the CPU. The message is a clause that says why."""


def of_header(name: str) -> str | None:
    return next((feature for feature, _, headers in _REFUSED if re.fullmatch(headers, name)), None)


def uses(source: Source) -> Iterator[tuple[int, str]]:
    """Each word of the program's that uses such a feature, but for inline PTX."""
    for i, word in enumerate(source.words):
        if (match := _NAMES.fullmatch(word)) and source.is_own(i):
            if word == "thrust" and source[i + 2] in THRUSTS_TUPLES:
                continue
            if word not in _NAMESPACES or source[i + 1] == "::" or source[i - 1] == "namespace":
                yield i, _REFUSED[(match.lastindex or 1) - 1][0]


def assembly_at(source: Source, i: int) -> int | None:
    """The end of the `asm(...)` that starts here, unless that is empty, as a barrier for the compiler is."""
    if source[i] not in ("asm", "__asm", "__asm__"):
        return None
    opening = i + 1 + (source[i + 1] in ("volatile", "__volatile__"))
    is_empty = source[opening + 1] == '""' and not source[opening + 2].startswith('"')
    return source.after(opening) if source[opening] == "(" and not is_empty else None


def scan(text: str) -> list[tuple[int, str]]:
    """The first line that uses each feature, in source that has not been preprocessed."""
    comments = r'("(?:\\.|[^"\\\n])*")|//.*|/\*(?s:.*?)\*/|^[ \t]*#[ \t]*(?:include.*)?'
    source = Source(re.sub(comments, lambda m: m[1] or "\n" * m[0].count("\n"), text, flags=re.MULTILINE))
    found = [*uses(source), *((i, PTX) for i in range(len(source.words)) if assembly_at(source, i))]
    first = {feature: source.places[i][1] for i, feature in sorted(found, reverse=True)}
    return sorted((line, feature) for feature, line in first.items())
