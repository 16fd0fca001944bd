"""Builds a folder's CUDA extensions for the CPU, where there is no GPU.

Such a build must see the torch that will load it, and offroad. So it is not isolated, and runs as under `offroad run`.
"""

import functools
import inspect
import os
import subprocess
import sys
import tomllib
from contextlib import suppress
from importlib import metadata
from pathlib import Path
from typing import Any

from pip._internal.build_env import NoOpBuildEnvironment
from pip._internal.distributions.sdist import SourceDistribution
from pip._vendor.packaging.requirements import Requirement

from offroad.base import options
from offroad.pip.hooking import note, replace

_NOT_NEEDED = ("ninja", "wheel", "pip", "torchvision", "torchaudio")
_HAS_NO_GPU = "import offroad, torch; raise SystemExit(torch.cuda.device_count())"


class _Hosted(NoOpBuildEnvironment):  # type: ignore[misc]
    def __enter__(self) -> None:
        os.environ[options.ACTIVE] = "1"

    def __exit__(self, *error: object) -> None:
        os.environ.pop(options.ACTIVE, None)


@functools.cache
def _has_torch_and_no_gpu() -> bool:
    return subprocess.run([sys.executable, "-P", "-c", _HAS_NO_GPU], capture_output=True).returncode == 0


def _lacking(folder: Path) -> list[str]:
    """What the build requires that is not installed."""
    required = []
    with suppress(OSError, ValueError, KeyError):
        project = tomllib.loads((folder / "pyproject.toml").read_text("utf-8-sig"))
        required = [Requirement(each) for each in project["build-system"]["requires"]]
    names = (each.name for each in required if not each.marker or each.marker.evaluate())
    return [name for name in names if name not in _NOT_NEEDED and not any(metadata.distributions(name=name))]


def _is_built_for_the_cpu(requirement: Any) -> bool:
    # Only a folder: pip keeps the wheels that it builds from other sources, and would reuse one beside a GPU.
    if not (requirement.editable or (requirement.link and requirement.link.is_existing_dir())):
        return False
    folder = Path(requirement.unpacked_source_directory)
    script = folder / "setup.py"
    if not script.is_file() or b"CUDAExtension" not in script.read_bytes() or not _has_torch_and_no_gpu():
        return False
    if lacking := _lacking(folder):
        note(f"to build the CUDA extensions of {folder} for the CPU, first install {' '.join(lacking)}")
        return False
    note(
        f"{folder} is built with the installed torch, and its CUDA extensions for the CPU; that may take minutes"
    )
    return True


def patch() -> None:
    prepare = SourceDistribution.prepare_distribution_metadata

    def prepare_distribution_metadata(self: Any, *args: Any, **kwargs: Any) -> Any:
        given = inspect.signature(prepare).bind(self, *args, **kwargs)
        if _is_built_for_the_cpu(self.req):
            self.req.build_env = _Hosted()
            for name in given.arguments.keys() & {"build_isolation"}:
                given.arguments[name] = "off" if isinstance(given.arguments[name], str) else False
        return prepare(*given.args, **given.kwargs)

    replace(SourceDistribution, "prepare_distribution_metadata", prepare_distribution_metadata)
