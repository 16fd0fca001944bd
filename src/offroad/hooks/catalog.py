"""What offroad stands in for and patches, by name, and the look-up of upstream names among the shims."""

from __future__ import annotations

import os
from importlib import import_module

TYPE_CHECKING = False
if TYPE_CHECKING:
    from types import ModuleType
    from typing import Any

# Distribution name: its version, and the top-level modules that it installs.
DISTRIBUTIONS = {
    "flash-attn": ("2.8.3", ("flash_attn",)),
    "flash-attn-3": ("3.0.0", ("flash_attn_interface", "flash_attn_3")),
    "sglang-kernel": ("0.4.10", ("sgl_kernel",)),
}
STAND_INS = {module for _, modules in DISTRIBUTIONS.values() for module in modules}

# Module: the offroad module whose PATCHES apply to it once it has loaded.
PATCHED = {
    "transformers.utils.import_utils": "offroad.patches.transformers",
    "transformers.modeling_flash_attention_utils": "offroad.patches.transformers",
    "transformers.integrations.flash_attention": "offroad.patches.transformers",
    "transformers.generation.continuous_batching.continuous_api": "offroad.patches.transformers",
    "transformers.modeling_utils": "offroad.patches.transformers",
}

SHIMS = os.path.join(os.path.dirname(os.path.dirname(__file__)), "shims")


def shim_file(name: str) -> str | None:
    """The source of the shim for an upstream module name, if there is one."""
    parts = name.split(".")
    if not all(part.isidentifier() and not part.startswith("_") for part in parts):
        return None
    stem = os.path.join(SHIMS, *parts)
    return next(filter(os.path.isfile, (os.path.join(stem, "__init__.py"), f"{stem}.py")), None)


def shim(name: str) -> ModuleType:
    return import_module(f"offroad.shims.{name}")


def resolve(name: str) -> Any:
    if not isinstance(name, str):
        raise TypeError(f"resolve takes a dotted name, not {type(name).__name__}")
    parts = name.split(".")
    for split in range(len(parts) - 1, 0, -1):
        module, (head, *rest) = ".".join(parts[:split]), parts[split:]
        if shim_file(module) is None:
            continue
        found: Any = shim(module)
        if head not in getattr(found, "__all__", ()):
            break
        try:
            for attribute in (head, *rest):
                found = getattr(found, attribute)
        except AttributeError:
            break
        return found
    raise LookupError(f"offroad has no implementation of {name!r}")
