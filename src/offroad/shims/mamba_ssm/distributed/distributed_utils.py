"""Copies of Mamba2's file import these, and call them only with a process group."""

from typing import Any, NoReturn

from torch import Tensor

__all__ = ["all_reduce", "reduce_scatter"]


def all_reduce(input_: Tensor, process_group: Any) -> NoReturn:
    raise NotImplementedError("offroad does not support tensor parallelism, which this reduction is for")


reduce_scatter = all_reduce
