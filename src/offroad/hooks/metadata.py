"""Distribution metadata for the packages that offroad stands in for."""

import sys
from collections.abc import Iterator
from contextlib import suppress
from importlib import import_module
from importlib.metadata import Distribution
from pathlib import Path
from typing import Any

from offroad import shims
from offroad.base import ledger
from offroad.catalog import installed, stand_ins, versions


class _StandIn(Distribution):
    def __init__(self, name: str) -> None:
        modules = stand_ins.BY_DISTRIBUTION[name].modules
        self._files = {
            "METADATA": f"Metadata-Version: 2.1\nName: {name}\nVersion: {versions.text(name)}\n",
            "top_level.txt": "".join(f"{module}\n" for module in modules),
        }

    def read_text(self, filename: str) -> str | None:
        return self._files.get(filename)

    def locate_file(self, path: Any) -> Any:
        return Path(shims.FOLDER, path)


def find(context: Any) -> Iterator[Distribution]:
    # Installers search one folder at a time, and must see only what is on disk.
    if list(getattr(context, "path", sys.path)) != sys.path:
        return
    wanted = getattr(context, "name", None)
    for name, record in stand_ins.BY_DISTRIBUTION.items():
        if wanted and stand_ins.canonical(wanted) != name:
            continue
        if record.only_if_needed and not (ledger.is_applied(record.package) or versions.is_asked_for(name)):
            continue
        if _is_ours(record.package, may_import=bool(wanted)):
            yield _StandIn(name)


def _is_ours(package: str, may_import: bool) -> bool:
    if not installed.is_real(package):
        return True
    # Only an import tells whether the real one is broken, and the answer must not change after it.
    if may_import and package not in sys.modules:
        with suppress(ImportError):  # asked from within an import that this one needs
            import_module(package)
    return installed.is_stand_in(package)
