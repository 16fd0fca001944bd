"""Kernels of the Hugging Face Hub: one module for each repository, laid out as its root is.

`get_kernel` and `has_kernel` are all that a program gets of the `kernels` package where that is not installed.
"""

from importlib import import_module
from types import ModuleType
from typing import Any

from offroad.base import report
from offroad.catalog.stand_ins import HUB_KERNELS


def get_kernel(
    repo_id: str, revision: str | None = None, version: object = None, **options: Any
) -> ModuleType:
    """The options say how to fetch it and whom to trust."""
    if why := lack(repo_id, revision, version):
        raise ModuleNotFoundError(f"{why}, and fetching it needs `pip install kernels`", name="kernels")
    report.event(repo_id, "applied", f"{repo_id} is not fetched: offroad stands in", report.REPLACED)
    return import_module(f"{__name__}.{HUB_KERNELS[repo_id][0]}")


def has_kernel(repo_id: str, revision: str | None = None, version: object = None, **options: Any) -> bool:
    return not lack(repo_id, revision, version)


def lack(repo_id: str, revision: str | None, version: object) -> str | None:
    """Why offroad cannot stand in. A form that it does not know may take or return something else."""
    if revision is not None and version is not None:
        raise ValueError("give a kernel's revision or its version, not both")
    if repo_id not in HUB_KERNELS:
        return f"offroad has no stand-in for {repo_id}"
    _, last, branches = HUB_KERNELS[repo_id]
    known = range(1, last + 1)
    if version in (None, *known) and revision in (None, "main", *branches, *(f"v{each}" for each in known)):
        return None
    asked = f"version {version!r}" if revision is None else f"revision {revision!r}"
    return f"offroad stands in for {repo_id} up to version {last}, but not for its {asked}"
