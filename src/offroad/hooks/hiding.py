"""Takes a module out of `sys.modules` as the import statement ends, so that the next importer asks the finder again."""

import _imp
import sys
import weakref
from importlib import import_module
from importlib.abc import Loader
from importlib.machinery import ModuleSpec
from types import ModuleType

from offroad.base import ledger
from offroad.hooks import need

_python = import_module("importlib._bootstrap")

# The stand-ins that have been imported. Their submodules are still in `sys.modules`.
kept: dict[str, ModuleType] = {}


def hide(module: ModuleType) -> None:
    """Call it while the module loads."""
    if waiting := need.importer().modules:
        # Python needs a package until its submodule has loaded too. It drops that one's lock just after.
        weakref.finalize(_python._get_module_lock(waiting[-1]), _remove, module)


def _remove(module: ModuleType) -> None:
    """It stays if another thread is importing from it. Python's import lock keeps one from starting."""
    package = module.__name__
    _imp.acquire_lock()
    try:
        locks = _python._module_locks.copy()
        is_in_use = any(ledger.is_within(name, package) and lock() for name, lock in locks.items())
        if not is_in_use and sys.modules.get(package) is module:
            del sys.modules[package]
    finally:
        _imp.release_lock()


class _Again(Loader):
    def create_module(self, spec: ModuleSpec) -> ModuleType:
        self._spec = kept[spec.name].__spec__
        return kept[spec.name]

    def exec_module(self, module: ModuleType) -> None:
        module.__spec__ = self._spec
        hide(module)


def spec_for(name: str) -> ModuleSpec | None:
    return ModuleSpec(name, _Again(), origin=kept[name].__file__, is_package=True) if name in kept else None
