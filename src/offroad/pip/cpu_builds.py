"""Builds a folder's CUDA extensions for the CPU, where there is no GPU.

Such a build must see the torch that will load it, and offroad. So it is not isolated, and runs as under `offroad run`.
"""

import functools
import inspect
import os
import shlex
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
_NEEDS_OFFROAD = """\
import sys, torch
from offroad.jit.cuda.cpu_kernels import are_in_folder, nvcc_can_build
sys.exit(int(torch.cuda.device_count() or (nvcc_can_build() and are_in_folder(sys.argv[1]))))
"""


class _Hosted(NoOpBuildEnvironment):  # type: ignore[misc]
    def __enter__(self) -> None:
        os.environ[options.ACTIVE] = "1"

    def __exit__(self, *error: object) -> None:
        os.environ.pop(options.ACTIVE, None)


@functools.cache
def _needs_offroad(folder: Path) -> bool:
    """False also without torch."""
    command = [sys.executable, "-P", "-c", _NEEDS_OFFROAD, str(folder)]
    return subprocess.run(command, capture_output=True).returncode == 0


def _lacking(folder: Path) -> list[str]:
    """What the build requires that is not installed."""
    required = []
    with suppress(OSError, ValueError, KeyError):
        project = tomllib.loads((folder / "pyproject.toml").read_text("utf-8-sig"))
        required = [Requirement(each) for each in project["build-system"]["requires"]]
    needed = (each for each in required if not each.marker or each.marker.evaluate())
    return [
        shlex.quote(f"{each.name}{each.specifier}")
        for each in needed
        if each.name not in _NOT_NEEDED and not _is_installed(each)
    ]


def _is_installed(required: Requirement) -> bool:
    """Any torch will do, since the build must be for the one that loads it."""
    found = next(iter(metadata.distributions(name=required.name)), None)
    return found is not None and (
        required.name == "torch" or required.specifier.contains(found.version, prereleases=True)
    )


def _is_built_for_the_cpu(requirement: Any) -> bool:
    # Only a folder: pip keeps the wheels that it builds from other sources, and would reuse one beside a GPU.
    if not (requirement.editable or (requirement.link and requirement.link.is_existing_dir())):
        return False
    folder = Path(requirement.unpacked_source_directory)
    script = folder / "setup.py"
    if not script.is_file() or b"CUDAExtension" not in script.read_bytes() or not _needs_offroad(folder):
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
