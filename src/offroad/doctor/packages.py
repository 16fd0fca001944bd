"""The state of each vendor package. One that is there is imported in a subprocess, since it may crash."""

import os
import subprocess
import sys

from offroad.hooks import boot, catalog, finder, loaders

_TIME_LIMIT = 120
_IMPORT = "import importlib, sys; print(getattr(importlib.import_module(sys.argv[1]), '__version__', ''))"


def states() -> list[dict[str, str]]:
    modules = dict.fromkeys(modules[0] for _, modules in catalog.DISTRIBUTIONS.values())
    return [
        dict(zip(("package", "state", "detail"), (module, *_state(module)), strict=True))
        for module in modules
    ]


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
        return "broken", f"its import took over {_TIME_LIMIT} s; uninstall it"
    if result.returncode < 0:
        return "broken", f"its import kills the process (signal {-result.returncode}); uninstall it"
    if result.returncode > 0:
        return (
            "broken",
            f"offroad stands in: {_last_line(result.stderr) or f'exit status {result.returncode}'}",
        )
    version = _last_line(result.stdout)
    return (
        "present",
        f"{f'version {version}: ' if version else ''}its kernels on their own devices, offroad's elsewhere",
    )


def _last_line(text: str) -> str:
    return text.strip().rpartition("\n")[2]
