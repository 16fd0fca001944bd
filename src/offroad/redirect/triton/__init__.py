"""Runs a program's own Triton kernels in Triton's interpreter, where Triton has no device.

The choice is made at each launch. TRITON_INTERPRET stays unset, so torch and other libraries see the
Triton that they would see without offroad.
"""

import sys
from types import ModuleType


def apply(module: ModuleType, late: bool) -> None:
    """If torch has yet to load, `activate` comes back for Triton."""
    if activate := sys.modules.get("offroad.redirect.activate"):
        activate.patch_triton(late)
