"""Keeps vLLM and diffusers on their own kernels once a program has imported offroad's FlashInfer.

They go on to call its fp4, MoE and TensorRT-LLM kernels, which the stand-in lacks.
"""

import functools
from collections.abc import Callable

from offroad.base.errors import Skip
from offroad.base.patching import Patch, applying
from offroad.catalog import installed
from offroad.catalog.patched import ASKING_FOR_FLASHINFER


def _absent(original: Callable[[], bool]) -> Callable[[], bool]:
    if installed.is_real("flashinfer"):
        raise Skip("the real FlashInfer is installed")
    return functools.wraps(original)(lambda: False)


def rows(module: str) -> list[Patch]:
    reason = "offroad's FlashInfer lacks the kernels that it would call"
    return [Patch(module, ASKING_FOR_FLASHINFER[module], _absent, reason, optional=True)]


apply = applying(rows)
