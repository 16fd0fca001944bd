"""What fla reads from its surroundings."""

import functools
import os
from importlib.util import find_spec
from typing import Any

import torch

__all__ = [
    "FLA_CI_ENV",
    "FLA_DISABLE_TENSOR_CACHE",
    "autotune_cache_kwargs",
    "check_pytorch_version",
    "find_spec_cached",
]

FLA_CI_ENV = os.environ.get("FLA_CI_ENV") == "1"
FLA_DISABLE_TENSOR_CACHE = True  # offroad's `tensor_cache` remembers nothing
autotune_cache_kwargs: dict[str, Any] = {}
find_spec_cached = functools.cache(find_spec)


def check_pytorch_version(version_s: str = "2.4") -> bool:
    return torch.__version__ >= version_s  # torch's string compares as a version
