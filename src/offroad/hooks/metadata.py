"""Distribution metadata for the packages that offroad stands in for."""

import sys
from collections.abc import Iterator
from contextlib import suppress
from importlib import import_module
from importlib.metadata import Distribution
from pathlib import Path
from typing import Any

from offroad.hooks import catalog, finder, loaders, versions


class _StandIn(Distribution):
    def __init__(self, name: str) -> None:
        modules = catalog.DISTRIBUTIONS[name][1]
        self._files = {
            "METADATA": f"Metadata-Version: 2.1\nName: {name}\nVersion: {versions.text(name)}\n",
            "top_level.txt": "".join(f"{module}\n" for module in modules),
        }

    def read_text(self, filename: str) -> str | None:
        return self._files.get(filename)

    def locate_file(self, path: Any) -> Any:
        return Path(catalog.SHIMS, path)


def find(context: Any) -> Iterator[Distribution]:
    # Installers search one folder at a time, and must see only what is on disk.
    if list(getattr(context, "path", sys.path)) != sys.path:
        return
    wanted = getattr(context, "name", None)
    for name, (_, modules) in catalog.DISTRIBUTIONS.items():
        if wanted and catalog.canonical(wanted) != name:
            continue
        if catalog.shim_file(modules[0]) and _is_ours(modules[0], may_import=bool(wanted)):
            yield _StandIn(name)


def _is_ours(package: str, may_import: bool) -> bool:
    if loaders.is_stand_in(package) or loaders.is_absent(finder.real_spec(package)):
        return True
    # Only an import tells whether the real one is broken, and the answer must not change after it.
    if may_import and package not in sys.modules:
        with suppress(ImportError):  # asked from within an import that this one needs
            import_module(package)
    return loaders.is_stand_in(package)
