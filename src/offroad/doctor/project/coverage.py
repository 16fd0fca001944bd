"""Whether offroad covers a dotted name. The shims and the redirect are asked; there is no list of them."""

import functools
import inspect
import re
import sys
from collections.abc import Iterable
from typing import Any

import torch

from offroad import shims
from offroad.base import devices
from offroad.catalog import stand_ins
from offroad.doctor.project import extensions, imports
from offroad.doctor.project.finding import COVERED, NOT_COVERED, OPTIONAL, SLOW
from offroad.jit import toolchain
from offroad.redirect import activate, target

Verdict = tuple[str, str]

NO_STAND_IN = "it needs CUDA, and offroad has no stand-in"
CUDA_ONLY = re.compile("|".join(module for _, module in stand_ins.WITHOUT_STAND_IN if module))
WIDE_TYPES = re.compile(r"torch\.(float64|double|complex(64|128)?|cfloat|cdouble|polar|view_as_complex)\b")
# These work without CUDA, so the redirect leaves them alone.
_HARMLESS = re.compile(
    r"torch\.cuda(\.(is_available|is_initialized|OutOfMemoryError|CudaError|seed|seed_all|get_arch_list|nvtx|memory"
    r"|amp|amp\.GradScaler|amp\.grad_scaler.*))?"
)
_DROPPED = re.compile(
    r"torchaudio\.(io|sox_effects|kaldi_io|prototype)\b|torchvision\.io\.(VideoReader|read_video_timestamps)\b"
)
_AUTOCAST = re.compile(r"torch\.cuda\.amp\.(autocast_mode\.)?(autocast|custom_fwd|custom_bwd)")


def of_name(name: str) -> Verdict | None:
    """None if the name has nothing to do with CUDA."""
    package = name.partition(".")[0]
    record = stand_ins.BY_MODULE.get(package)
    is_compiled = package in stand_ins.EXTENSIONS or (record is not None and record.is_compiled)
    if is_compiled and re.search(r"[._](bwd$|backward|wgrad|dgrad)", name) and package != "flash_attn_2_cuda":
        return OPTIONAL, "offroad lacks it, and only training calls it"
    if _DROPPED.match(name):
        return NOT_COVERED, "the version that goes with a torch new enough for offroad no longer has it"
    if name.startswith("mmcv.ops"):
        return NOT_COVERED, NO_STAND_IN
    if package in stand_ins.BY_MODULE:
        return _of_stand_in(name)
    if name == "triton":
        return of_triton()
    if package == "pynvml":
        return COVERED, "NVML gives the device's name and memory, and supports nothing else"
    if CUDA_ONLY.fullmatch(package):
        return NOT_COVERED, NO_STAND_IN
    if name.endswith("cpp_extension.CUDAExtension"):
        return extensions.verdict()
    if name.startswith("triton.") and "inline_asm" in name:
        return NOT_COVERED, "of inline assembly, only single instructions such as tanh.approx run"
    if name == "torch.compile":
        return COVERED, "it compiles for the device"
    if WIDE_TYPES.fullmatch(name):
        return _of_wide_type(name)
    if _AUTOCAST.fullmatch(name):
        return redirected("autocast")
    if name.startswith("torch.cuda.") and not _HARMLESS.fullmatch(name):
        return _of_torch(name)
    return None


def of_triton() -> Verdict:
    if sys.platform != "linux" and not imports.is_installed("triton"):
        return (
            NOT_COVERED,
            "Triton is published only for Linux, so its kernels load here but cannot be launched",
        )
    if why := toolchain.why_absent():
        return SLOW, f"the program's own kernels are interpreted, because {why}"
    return COVERED, "the program's own kernels are compiled for the CPU"


def _of_wide_type(name: str) -> Verdict:
    what = "float64" if re.search("float64|double|128", name) else "complex numbers"
    if not devices.row(kind := target.kind()).has_wide_types:
        return NOT_COVERED, f"{kind} may lack {what}; `--device cpu` does not"
    lacking = sorted(kind for kind in devices.OFFERED if not devices.row(kind).has_wide_types)
    return COVERED, f"the CPU has {what}, which {' and '.join(lacking)} may lack"


def redirected(group: str) -> Verdict:
    return COVERED, f"redirected ({group.replace('_', ' ')})"


def _of_stand_in(name: str) -> Verdict:
    if shims.source_file(name) is not None or _resolved(name) is not None:
        return COVERED, "offroad stands in"
    owner, _, last = name.rpartition(".")
    if last in ("__file__", "__path__", "__name__", "__spec__") or _resolved(owner) is not None:
        return _of_stand_in(owner)  # an attribute of something that we have
    if stand_ins.BY_MODULE[name.partition(".")[0]].installs_anywhere:
        return NOT_COVERED, "offroad lacks it; with Triton, the real package's kernels run"
    return NOT_COVERED, "offroad's stand-in lacks it"


def _resolved(name: str) -> Any:
    try:
        return shims.resolve(name)
    except LookupError:
        return None


def unknown_keywords(name: str, keywords: Iterable[str]) -> list[str]:
    if name.partition(".")[0] not in stand_ins.BY_MODULE:
        return []
    try:
        parameters = inspect.signature(_resolved(name)).parameters
    except (TypeError, ValueError):
        return []
    if any(parameter.kind == parameter.VAR_KEYWORD for parameter in parameters.values()):
        return []
    return [keyword for keyword in keywords if keyword not in parameters]


@functools.cache
def _of_torch(name: str) -> Verdict:
    replaced = activate.replaced()
    found: Any = torch
    for attribute in name.split(".")[1:]:
        owner, found = found, getattr(found, attribute, None)
        if group := replaced.get((id(owner), attribute)):
            return redirected(group)
        if isinstance(found, type):  # a class stays where it is, and its methods are replaced
            for (patched, _), group in replaced.items():
                if patched == id(found):
                    return redirected(group)
    return NOT_COVERED, "the redirect has no answer for it"
