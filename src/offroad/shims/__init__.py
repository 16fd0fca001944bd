"""The packages that offroad stands in for, laid out as upstream lays them out, and the look-up among them.

A module's `__all__` is what it offers under the upstream name. `KERNELS` lists the functions to wrap
when the real package is present, and `OLDER_KEYWORDS` what they read from `**kwargs`. `SUPPLIED`
lists the names to add to a real module that lacks them, and `OPERATORS` what importing it adds to
`torch.ops`. `STATEFUL` lists the classes, and the functions on their objects, that replace the real
ones whole where there is no CUDA device. A package's `_trials.py` says how the real
one's kernels are tried. Other modules with a leading underscore are shared helpers.
"""

from __future__ import annotations

import os
from importlib import import_module

from offroad.catalog import patched

TYPE_CHECKING = False
if TYPE_CHECKING:
    from types import ModuleType
    from typing import Any

FOLDER = os.path.dirname(__file__)


def _current_name(name: str) -> str:
    new, old = patched.VLLM_FLA
    return new + name.removeprefix(old) if name == old or name.startswith(f"{old}.") else name


def source_file(name: str) -> str | None:
    """That of the shim for an upstream module name, if there is one."""
    parts = _current_name(name).split(".")
    # A file with a leading underscore is a helper of ours, but a folder may be upstream's.
    if not all(part.isidentifier() for part in parts) or parts[-1].startswith("_"):
        return None
    stem = os.path.join(FOLDER, *parts)
    return next(filter(os.path.isfile, (os.path.join(stem, "__init__.py"), f"{stem}.py")), None)


def load(name: str) -> ModuleType:
    return import_module(f"{__name__}.{_current_name(name)}")


def resolve(name: str) -> Any:
    if not isinstance(name, str):
        raise TypeError(f"resolve takes a dotted name, not {type(name).__name__}")
    parts = name.split(".")
    for split in range(len(parts) - 1, 0, -1):
        module, (head, *rest) = ".".join(parts[:split]), parts[split:]
        if source_file(module) is None:
            continue
        found: Any = load(module)
        if head not in getattr(found, "__all__", ()):
            break
        try:
            for attribute in (head, *rest):
                found = getattr(found, attribute)
        except AttributeError:
            break
        return found
    raise LookupError(f"offroad has no implementation of {name!r}")
