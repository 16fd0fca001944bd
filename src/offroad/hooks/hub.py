"""Where Hugging Face's `kernels` is not installed, a program may still ask for a Hub kernel that offroad has.

The module is in `sys.modules` only during the program's import statement, so transformers never finds it.
"""

import sys
import weakref
from importlib import import_module
from importlib.abc import Loader
from importlib.machinery import ModuleSpec
from types import ModuleType

from offroad.hooks import need
from offroad.redirect import callers


class _Loader(Loader):
    def exec_module(self, module: ModuleType) -> None:
        hub = import_module("offroad.shims._hub")
        vars(module).update(get_kernel=hub.get_kernel, has_kernel=hub.has_kernel, __spec__=None)


def _hide(name: str) -> None:
    if isinstance(getattr(sys.modules.get(name), "__loader__", None), _Loader):
        del sys.modules[name]


def spec_for(name: str) -> ModuleSpec | None:
    frame, depth, only_looks = need.importer()
    if frame is None or depth != 1 or only_looks or not callers.runs_program(frame) or need.own_way(frame):
        return None
    spec = ModuleSpec(name, _Loader())
    weakref.finalize(spec, _hide, name)  # Python drops the spec as the import ends
    return spec
