"""The switch for repeatable gradients. offroad's kernels give the same bits either way."""

import os

import torch

__all__ = ["set_deterministic_mode", "use_deterministic_mode"]

_chosen: bool | None = None


def set_deterministic_mode(value: bool | None) -> None:
    global _chosen
    _chosen = value


def use_deterministic_mode() -> bool:
    if _chosen is not None:
        return _chosen
    variable = os.environ.get("MAMBA_DETERMINISTIC")
    return variable.startswith("1") if variable else torch.are_deterministic_algorithms_enabled()
