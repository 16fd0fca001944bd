"""Masks packed eight to a byte."""

import torch
import torch.nn.functional as F
from torch import Tensor

from offroad.ops._indexing import sequence_of_tokens
from offroad.shims._common import require
from offroad.shims.flashinfer._tensors import check, check_choice, check_indices

__all__ = ["packbits", "segment_packbits"]
KERNELS = __all__

_BITS = (torch.bool, torch.uint8, torch.int8)


def packbits(x: Tensor, bitorder: str = "big") -> Tensor:
    check_choice("bitorder", bitorder, ("big", "little"))
    check("x", x, ["bits"], _BITS)
    bits = F.pad((x != 0).to(torch.uint8), (0, -len(x) % 8)).view(-1, 8)
    places = torch.arange(8, dtype=torch.uint8, device=x.device)
    return (bits << (places if bitorder == "little" else 7 - places)).sum(1, dtype=torch.uint8)


def segment_packbits(x: Tensor, indptr: Tensor, bitorder: str = "big") -> tuple[Tensor, Tensor]:
    """Each segment starts on a new byte. Also returns where."""
    check("x", x, ["bits"], _BITS)
    check_indices("indptr", indptr, "batch + 1", x.device)
    starts, ends = indptr[:-1], indptr[1:]
    require(
        (starts >= 0) & (starts <= ends) & (ends <= len(x)),
        "indptr must rise from 0 to at most the length of x",
    )
    edges = F.pad(((ends - starts + 7) // 8).cumsum(0), (1, 0))
    segment, byte, _ = sequence_of_tokens(edges, int(edges[-1]))
    first = starts[segment] + 8 * byte
    bits = F.pad(x != 0, (0, 8)).unfold(0, 8, 1)[first]
    inside = torch.arange(8, device=x.device) < (ends[segment] - first)[:, None]
    return packbits((bits & inside).flatten(), bitorder), edges.int()
