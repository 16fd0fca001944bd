"""Has torch put large tensors on huge pages, as NumPy does. Weights then stream faster, and results fault less."""

import os
from pathlib import Path

import torch

from offroad.base import options

_SWITCH = "THP_MEM_ALLOC_ENABLE"
_POLICY = Path("/sys/kernel/mm/transparent_hugepage/enabled")


def apply(name: str, late: bool) -> None:
    if not options.fast_linear or _SWITCH in os.environ or not os.access(_POLICY, os.R_OK):
        return
    if "[madvise]" in _POLICY.read_text():
        os.environ[_SWITCH] = "1"
        torch.UntypedStorage(1)  # torch reads the switch once, as it first allocates
        del os.environ[_SWITCH]
