"""The import finder: it stands in for packages, and patches modules as they finish loading."""

from __future__ import annotations

import sys
from importlib import import_module

from offroad import shims
from offroad.catalog import installed, patched, stand_ins

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterable, Mapping, Sequence
    from importlib.machinery import ModuleSpec
    from types import ModuleType
    from typing import Any


def _has_shim(name: str) -> bool:
    return name.partition(".")[0] in stand_ins.BY_MODULE and shims.source_file(name) is not None


def _is_upstreams(name: str) -> bool:
    from offroad.hooks import own

    return not own.is_own(name, getattr(sys.modules[name], "__spec__", None))


class _Finder:
    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        package, dot, _ = name.partition(".")
        if dot and package in patched.IF_ABSENT and hasattr(type(sys.modules.get(package)), "_is_offroads"):
            return import_module(patched.IF_ABSENT[package]).spec_for(name)
        is_watched = name in patched.ACTORS or name in patched.MOVED or _has_shim(name)
        if not is_watched or installed.is_searching(name):
            return None
        from offroad.hooks import loaders, moved

        real = installed.real_spec(name, path, target)
        return (real or moved.spec_for(name)) if name in patched.MOVED else loaders.spec_for(name, real)

    def find_distributions(self, context: Any = None) -> Iterable[Any]:
        from offroad.hooks import metadata

        return metadata.find(context)


_finder = _Finder()


def is_started() -> bool:
    return _finder in sys.meta_path


def start() -> list[str]:
    """Also patches what has loaded already. Returns the packages in which copies of a name may be left."""
    sys.meta_path.insert(0, _finder)
    real = _loaded(filter(_is_upstreams, filter(_has_shim, list(sys.modules))))
    early = real + _loaded(name for names in patched.REPLACING_NAMES.values() for name in names)
    for name in real:
        from offroad.hooks import vendor

        vendor.apply(name, late=True)
    catch_up(patched.ACTING_ON)
    return sorted({name.partition(".")[0] for name in early})


def catch_up(table: Mapping[str, Iterable[str]]) -> None:
    # Listed first: a module that one of ours imports is patched as it loads.
    for actor, names in [(actor, _loaded(names)) for actor, names in table.items()]:
        for name in names:
            import_module(actor).apply(name, True)


def _loaded(names: Iterable[str]) -> list[str]:
    """Deepest first: a package then finds its re-exports already replaced."""
    found = [name for name in names if sys.modules.get(name) is not None]
    return sorted(found, key=lambda name: -name.count("."))


def stop() -> None:
    if is_started():
        sys.meta_path.remove(_finder)
