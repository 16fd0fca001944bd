"""Distribution metadata for the packages that offroad stands in for."""

import re
import sys
from collections.abc import Iterator
from importlib.metadata import Distribution
from pathlib import Path
from typing import Any

from offroad.hooks import catalog, finder, loaders


class _StandIn(Distribution):
    def __init__(self, name: str) -> None:
        version, modules = catalog.DISTRIBUTIONS[name]
        self._files = {
            "METADATA": f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}+offroad\n",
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
        if wanted and re.sub(r"[-_.]+", "-", wanted).lower() != name:
            continue
        if loaders.is_stand_in(modules[0]) or loaders.is_absent(finder.real_spec(modules[0])):
            yield _StandIn(name)
