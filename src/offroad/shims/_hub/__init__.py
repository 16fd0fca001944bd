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
    """There is one form of each, whatever its version. The options say how to fetch it and whom to trust."""
    if revision is not None and version is not None:
        raise ValueError("give a kernel's revision or its version, not both")
    if not has_kernel(repo_id):
        raise ModuleNotFoundError(
            f"offroad has no stand-in for {repo_id}, and fetching it needs `pip install kernels`",
            name="kernels",
        )
    report.event(repo_id, "applied", f"{repo_id} is not fetched: offroad stands in", report.REPLACED)
    return import_module(f"{__name__}.{HUB_KERNELS[repo_id]}")


def has_kernel(repo_id: str, revision: str | None = None, version: object = None, **options: Any) -> bool:
    return repo_id in HUB_KERNELS
