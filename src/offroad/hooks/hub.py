"""Where Hugging Face's `kernels` is not installed, a program may still ask for a Hub kernel that offroad has.

The module is in `sys.modules` only during the program's import statement, so transformers never finds it.
"""

from importlib import import_module
from importlib.abc import Loader
from importlib.machinery import ModuleSpec
from types import ModuleType

from offroad.hooks import hiding, need
from offroad.redirect import callers


class _Loader(Loader):
    def exec_module(self, module: ModuleType) -> None:
        hub = import_module("offroad.shims._hub")
        vars(module).update(get_kernel=hub.get_kernel, has_kernel=hub.has_kernel)
        hiding.hide(module)


def spec_for(name: str) -> ModuleSpec | None:
    frame, modules, only_looks = need.importer()
    is_programs = frame is not None and callers.runs_program(frame) and not need.own_way(frame)
    return ModuleSpec(name, _Loader()) if is_programs and modules == [name] and not only_looks else None
