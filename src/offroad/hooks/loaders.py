"""Loads a watched module: ours if the real one is absent or broken, otherwise the real one, patched."""

import os
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from importlib import import_module
from importlib.abc import Loader
from importlib.machinery import ModuleSpec, PathFinder
from importlib.util import module_from_spec
from traceback import walk_tb
from types import ModuleType
from typing import Any

from offroad import shims
from offroad.base import ledger, report
from offroad.catalog import installed, patched, stand_ins, versions
from offroad.hooks import own

_ABSENT = "not installed"

# The real modules that are running their own code now.
_loading: list[str] = []


def spec_for(name: str, real: ModuleSpec | None) -> ModuleSpec | None:
    if own.is_own(name, real):
        if real is not None and real.loader is not None and "." not in name:
            real.loader = _Keeping(real.loader)
        return real
    if _may_stand_in(name):
        if installed.is_stand_in(parent := name.rpartition(".")[0]):
            # A guest is installed into a bare folder of the package's name, which follows ours in the path.
            is_guest = name in stand_ins.BY_MODULE[name.partition(".")[0]].guests
            folders = sys.modules[parent].__path__[1:] if is_guest else []
            if installed.is_empty(real := PathFinder.find_spec(name, folders)):
                return _stand_in_spec(name, None)
        elif installed.is_empty(real):
            if not _is_needed(name):
                return real
            again = _hiding().spec_for(name) if _is_a_sign(name) else None
            return again or _stand_in_spec(name, _ABSENT, (real and real.submodule_search_locations) or ())
    # A package that we stand in for does better to fail, and get offroad's kernels.
    if (
        name in patched.IF_ABSENT
        and real is None
        and not any(each.partition(".")[0] in stand_ins.BY_MODULE for each in _loading)
    ):
        return import_module(patched.IF_ABSENT[name]).spec_for(name)
    if real is not None and real.loader is not None:
        real.loader = _Watching(real.loader)
    return real


def _may_stand_in(name: str) -> bool:
    """Not for a module that offroad only patches. Nor for the extension of a real package that is asking
    for it: without its own the package is broken, and ours replaces it whole."""
    if name in patched.ACTORS:
        return False
    package = stand_ins.EXTENSIONS.get(name)
    return package is None or not any(ledger.is_within(module, package) for module in _loading)


def _is_needed(name: str) -> bool:
    record = stand_ins.BY_MODULE.get(name)
    return not (record and record.only_if_needed) or import_module("offroad.hooks.need").is_needed(name)


def _is_package(name: str) -> bool:
    return name in stand_ins.BY_MODULE and name not in stand_ins.EXTENSIONS


def _is_a_sign(name: str) -> bool:
    return _is_package(name) and stand_ins.BY_MODULE[name].is_a_sign


def _hiding() -> ModuleType:
    """It brings the reading of source, which most programs never need."""
    return import_module("offroad.hooks.hiding")


def _fatal_fault(name: str) -> str | None:
    """How importing a real package would take this process with it. An exception can wait to be caught."""
    if name not in stand_ins.BY_MODULE:
        return None
    from offroad import probe

    with suppress(ImportError):
        import_module("torch")  # whose libraries an extension needs
    return None if probe.is_child or not _is_package(name) else probe.importing(name).fatal


def _patch(name: str) -> None:
    for actor in patched.ACTORS.get(name, ()):
        import_module(actor).apply(name, False)
    if name not in patched.ACTORS:
        from offroad.hooks import vendor

        vendor.apply(name, late=False)


def _stand_in_spec(name: str, why: str | None, more_folders: Iterable[str] = ()) -> ModuleSpec:
    origin = shims.source_file(name)
    assert origin is not None
    spec = ModuleSpec(name, _StandIn(why), origin=origin)
    spec.has_location = True
    if os.path.basename(origin) == "__init__.py":
        spec.submodule_search_locations = [os.path.dirname(origin), *more_folders]
    return spec


class _StandIn(installed.StandInLoader, Loader):
    """Fills a module with what its shim offers, so both names give the same objects."""

    def exec_module(self, module: ModuleType) -> None:
        name = module.__name__
        shim = shims.load(name)
        # Which names a shim has may depend on the version that it plays.
        offered = [attribute for attribute in getattr(shim, "__all__", ()) if hasattr(shim, attribute)]
        module.__doc__ = shim.__doc__
        for attribute in offered:
            value = getattr(shim, attribute)
            if isinstance(value, ModuleType):
                value = import_module(f"{name}.{attribute}")
            elif f"{shim.__name__}.{attribute}" in sys.modules and shims.source_file(f"{name}.{attribute}"):
                import_module(f"{name}.{attribute}")  # imported later, it would take its function's place
            setattr(module, attribute, value)
        if operators := getattr(shim, "OPERATORS", None):
            operators.offer()
        vars(module)["__all__"] = [attribute for attribute in offered if not attribute.startswith("_")]
        if "__getattr__" in vars(shim):
            vars(module)["__getattr__"] = shim.__getattr__
        if self.why is None:
            return
        switches = stand_ins.BY_MODULE[name].switches if _is_package(name) else ()
        added = [variable for variable in switches if variable not in os.environ]
        os.environ.update(dict.fromkeys(added, "1"))
        hiding = _hiding() if self.why == _ABSENT and _is_a_sign(name) else None
        if hiding:
            hiding.kept[name] = module
            hiding.hide(module)

        def undo() -> None:
            _forget(name)
            if hiding:
                hiding.kept.pop(name, None)
            for variable in added:
                os.environ.pop(variable, None)

        ledger.record(name, "applied", f"{self.why}, so offroad stands in", undo)
        if self.why == _ABSENT:
            report.remark(name, report.REPLACED, f"{name} is {_ABSENT}, so offroad stands in")
        else:
            report.remark(name, report.ATTENTION, f"{name} {self.why}, so offroad stands in")


class _Watching(Loader):
    """Runs a module with its real loader, then patches it before any importer copies names from it."""

    def __init__(self, real: Loader) -> None:
        self._real = real
        self._fault: str | None = None

    def __getattr__(self, attribute: str) -> Any:
        return getattr(self.__dict__.get("_real"), attribute)

    def create_module(self, spec: ModuleSpec) -> ModuleType | None:
        try:
            return self._real.create_module(spec)
        except ImportError as error:  # a compiled module fails here, for want of a library or a symbol
            if not _may_stand_in(spec.name):
                raise
            self._fault = _summary(error)
            return None

    def exec_module(self, module: ModuleType) -> None:
        spec = module.__spec__
        assert spec is not None
        module.__loader__ = spec.loader = self._real
        if fault := self._fault or _fatal_fault(spec.name):
            return _replace_broken(spec.name, fault)
        try:
            with _running(spec.name):
                self._real.exec_module(module)
        except (Exception, SystemExit) as error:
            if not _may_stand_in(spec.name) or _breaks_package(spec.name, error):
                raise
            _replace_broken(spec.name, _summary(error))
        else:
            _patch(spec.name)


class _Keeping(_Watching):
    """Runs a project's own copy of a package, which may import offroad's compiled modules."""

    def exec_module(self, module: ModuleType) -> None:
        spec = module.__spec__
        assert spec is not None
        module.__loader__ = spec.loader = self._real
        may_give_way, unused = own.may_give_way(spec), f"the project's own {spec.origin} is not used"
        if may_give_way and (fault := _fatal_fault(spec.name)):
            return _replace_broken(spec.name, f"{fault}; {unused}")
        try:
            self._real.exec_module(module)
        except (Exception, SystemExit) as error:
            if not may_give_way:
                raise
            _replace_broken(spec.name, f"{_summary(error)}; {unused}")
        else:
            if stand_ins.BY_MODULE[spec.name].extensions:
                versions.follow_real(spec.name, vars(module).get("__version__"))
            report.remark(
                spec.name, report.REPLACED, f"{spec.name} is the project's own, so its Python is kept"
            )


def _summary(error: BaseException) -> str:
    return f"{type(error).__name__}: {next(iter(str(error).splitlines()), '')}"


@contextmanager
def _running(name: str) -> Iterator[None]:
    ours = [
        extension for extension, package in stand_ins.EXTENSIONS.items() if ledger.is_within(name, package)
    ]
    hidden = {extension: sys.modules.pop(extension) for extension in ours if installed.is_stand_in(extension)}
    _loading.append(name)
    try:
        yield
    finally:
        _loading.remove(name)
        sys.modules.update(hidden)


def _breaks_package(name: str, error: BaseException) -> bool:
    """Whether a submodule failed on its extension while its package was loading. That is replaced whole."""
    if name.partition(".")[0] not in _loading:
        return False
    modules = [frame.f_globals.get("__name__") for frame, _ in walk_tb(error.__traceback__)]
    return any(module in stand_ins.EXTENSIONS for module in (getattr(error, "name", None), *modules))


def _replace_broken(name: str, reason: str) -> None:
    ledger.undo_within(name)
    _forget(name)
    why = f"failed to import ({reason})"
    if _is_package(name):
        with suppress(AttributeError, OSError, ValueError):
            sys.stderr.write(f"offroad: {name} {why}; offroad's takes its place\n")
    spec = _stand_in_spec(name, why)
    # The import system hands back whatever sys.modules holds when the loader returns.
    module = sys.modules[name] = module_from_spec(spec)
    assert spec.loader is not None
    spec.loader.exec_module(module)


def _forget(name: str) -> None:
    parent, _, child = name.rpartition(".")
    if parent in sys.modules:
        vars(sys.modules[parent]).pop(child, None)
    for loaded in list(sys.modules):
        if ledger.is_within(loaded, name):
            del sys.modules[loaded]
