"""The state of each vendor package. One that is there is imported in a subprocess, since it may crash."""

import os
import subprocess
import sys

from offroad.hooks import boot, catalog, finder, loaders
from offroad.hooks.probe import THE_REST, identity, store

_TIME_LIMIT = 120
_IMPORT = "import importlib, sys; print(getattr(importlib.import_module(sys.argv[1]), '__version__', ''))"


def states() -> list[dict[str, str]]:
    modules = dict.fromkeys(modules[0] for _, modules in catalog.DISTRIBUTIONS.values())
    return [
        dict(zip(("package", "state", "detail"), (module, *_state(module)), strict=True))
        for module in modules
    ]


def verdicts() -> list[dict[str, str]]:
    """What the probe has found, in every environment of this user."""
    rows = []
    for record in store.records():
        key, faults = record["key"], record["faults"]
        failed = {trial: why for trial, why in faults.items() if why and trial != THE_REST}
        tried = [trial for trial in faults if trial not in ("import", THE_REST)]
        if (failed or tried) and "rows" not in key:  # those are timings of linear layers
            rows.append({
                "package": key["package"],
                "device": key.get("device", "any"),
                "dtype": key.get("dtype", "any"),
                "head_size": "/".join(map(str, dict.fromkeys(key.get("head_sizes", ())))) or "any",
                "installation": "this" if key.get("files") == identity.installation(key["package"]) else "another",
                "verdict": "fails" if failed else "works",
                "detail": next((f"{trial} {why}" for trial, why in failed.items()), f"{len(tried)} tried"),
            })  # fmt: skip
    return sorted(rows, key=lambda row: list(row.values()))


def _state(module: str) -> tuple[str, str]:
    if loaders.is_absent(finder.real_spec(module)):
        return "absent", "offroad stands in"
    environment = {name: value for name, value in os.environ.items() if name != boot.ACTIVE}
    try:
        result = subprocess.run(
            [sys.executable, "-c", _IMPORT, module],
            env=environment,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            errors="replace",
            timeout=_TIME_LIMIT,
            check=False,
        )
    except subprocess.TimeoutExpired:
        return "broken", f"offroad stands in: its import took over {_TIME_LIMIT} s"
    if result.returncode < 0:
        return "broken", f"offroad stands in: its import kills the process (signal {-result.returncode})"
    if result.returncode > 0:
        return (
            "broken",
            f"offroad stands in: {_last_line(result.stderr) or f'exit status {result.returncode}'}",
        )
    version = _last_line(result.stdout)
    return (
        "present",
        f"{f'version {version}: ' if version else ''}its kernels where they work, offroad's elsewhere",
    )


def _last_line(text: str) -> str:
    return text.strip().rpartition("\n")[2]
