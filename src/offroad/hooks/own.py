"""A project's own module that has the name of a package with a stand-in. offroad leaves its Python alone."""

import os
import re
import sys
from importlib.machinery import ModuleSpec
from pathlib import Path

from offroad import shims
from offroad.catalog import installed, stand_ins


def is_own(name: str, real: ModuleSpec | None) -> bool:
    """`real` is what Python finds for this name. A package speaks for its modules."""
    package = name.partition(".")[0]
    if package not in stand_ins.BY_MODULE or installed.is_stand_in(package):
        return False
    spec = real if name == package else getattr(sys.modules.get(package), "__spec__", None)
    if spec is None:
        return False
    if spec.origin is None:
        return any(_has_modules(package, folder) for folder in spec.submodule_search_locations or ())
    if not spec.origin.endswith(".py"):  # a compiled module is what offroad is there to replace
        return False
    if stand_ins.BY_MODULE[package].is_compiled:
        return True
    is_package = spec.submodule_search_locations is not None
    return package not in stand_ins.EXTENSIONS and installed.is_projects_own(
        package, os.path.dirname(spec.origin) if is_package else spec.origin
    )


def _has_modules(package: str, folder: str) -> bool:
    """Whether a folder with no `__init__.py` is a copy of the package all the same."""
    modules = (
        f"{package}.{file.relative_to(folder).parts[0].removesuffix('.py')}" for file in _sources(folder)
    )
    guests = stand_ins.BY_MODULE[package].guests
    is_copy = (module not in guests and shims.source_file(module) for module in modules)
    return installed.is_projects_own(package, folder) and any(is_copy)


def _sources(place: str) -> list[Path]:
    return list(Path(place).rglob("*.py")) if os.path.isdir(place) else [Path(place)]


def may_give_way(spec: ModuleSpec) -> bool:
    """Whether offroad's may take its place if it fails to import.

    So it is for a placeholder, which has no code to lose, and where offroad has no compiled modules to put under it.
    """
    if "." in spec.name:
        return False
    record = stand_ins.BY_MODULE[spec.name]
    if record.is_compiled:
        return False
    if not (record.extensions or record.installs_anywhere):
        return True
    place = next(iter(spec.submodule_search_locations or ()), spec.origin or "")
    return not any(re.search(rb"(?m)^\s*(def|class) ", file.read_bytes()) for file in _sources(place))
