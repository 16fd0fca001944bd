"""The import finder: it stands in for packages, and patches modules as they finish loading."""

from __future__ import annotations

import sys
from _thread import get_ident as _thread_id
from importlib import import_module
from importlib.machinery import ModuleSpec

from offroad.hooks import catalog

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterable, Sequence
    from types import ModuleType
    from typing import Any


def _is_watched(name: str) -> bool:
    if name in catalog.PATCHED:
        return True
    return name.partition(".")[0] in catalog.STAND_INS and catalog.shim_file(name) is not None


def real_spec(
    name: str, path: Sequence[str] | None = None, target: ModuleType | None = None
) -> ModuleSpec | None:
    """What the other finders would import."""
    key = (name, _thread_id())
    if key in _searching:  # another hook that asks every finder, as this one does
        return None
    _searching.add(key)
    try:
        for other in list(sys.meta_path):
            if other is not _finder and hasattr(other, "find_spec"):
                spec = other.find_spec(name, path, target)
                if spec is not None:
                    return spec
        return None
    finally:
        _searching.discard(key)


class _Finder:
    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if not (name in catalog.REDIRECTED or _is_watched(name)) or (name, _thread_id()) in _searching:
            return None
        from offroad.hooks import loaders

        return loaders.spec_for(name, real_spec(name, path, target))

    def find_distributions(self, context: Any = None) -> Iterable[Any]:
        from offroad.hooks import metadata

        return metadata.find(context)


_finder = _Finder()
_searching: set[tuple[str, int]] = set()


def is_started() -> bool:
    return _finder in sys.meta_path


def start() -> None:
    if not is_started():
        sys.meta_path.insert(0, _finder)


def catch_up() -> list[str]:
    """Patch the modules that loaded before the finder started. Returns the packages in which copies may be left."""
    loaded = [name for name, module in list(sys.modules.items()) if module is not None and _is_watched(name)]
    if loaded:
        from offroad.hooks import loaders

        # Deepest first: a package then finds its re-exports already replaced.
        for name in sorted(loaded, key=lambda name: -name.count(".")):
            loaders.patch(sys.modules[name], name, late=True)
    return sorted(
        {name.partition(".")[0] for name in loaded} - {"torch"}
    )  # only a method of torch's is patched


def catch_up_redirect() -> None:
    for name, source in catalog.REDIRECTED.items():
        if sys.modules.get(name) is not None:
            import_module(source).apply(sys.modules[name], late=True)


def stop() -> None:
    if is_started():
        sys.meta_path.remove(_finder)
        from offroad.hooks import ledger

        ledger.undo_all()
