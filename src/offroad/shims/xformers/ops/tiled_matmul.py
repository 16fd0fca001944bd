"""A product of matrices that are given as grids of tiles."""

import torch
from torch import Tensor

__all__ = KERNELS = ["tiled_matmul"]


def tiled_matmul(a: list[list[Tensor]], b: list[list[Tensor]]) -> list[list[Tensor]]:
    columns = [torch.cat(column) for column in zip(*b, strict=True)]
    return [[row @ column for column in columns] for row in (torch.cat(tiles, 1) for tiles in a)]
