"""The largest items of each row."""

from enum import IntEnum

from torch import Tensor

from offroad.base.errors import InputError
from offroad.shims.flashinfer._tensors import check

__all__ = ["TopKTieBreak", "top_k"]
KERNELS = ["top_k"]


class TopKTieBreak(IntEnum):
    """Which indices to prefer among equal items."""

    NONE = 0
    SMALL = 1
    LARGE = 2


def top_k(
    input: Tensor,
    k: int,
    sorted: bool = False,
    deterministic: bool = False,
    tie_break: int = TopKTieBreak.NONE,
    dsa_graph_safe: bool = False,
) -> tuple[Tensor, Tensor]:
    """The values and their indices, always in falling order."""
    check("input", input, ["batch", "items"])
    if not 0 <= k <= input.shape[1]:
        raise InputError(f"k must lie between 0 and the {input.shape[1]} items of a row, not {k}")
    if TopKTieBreak(tie_break) is TopKTieBreak.NONE:
        indices = input.topk(k).indices
    elif tie_break == TopKTieBreak.SMALL:
        indices = input.argsort(stable=True, descending=True)[:, :k].contiguous()
    else:
        indices = input.argsort(stable=True).flip(1)[:, :k].contiguous()
    return input.gather(1, indices), indices
