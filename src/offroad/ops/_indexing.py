"""Index arithmetic that never reads a value back from the device."""

import torch
from torch import Tensor


def spread(mask: Tensor, like: Tensor) -> Tensor:
    """`mask` with trailing axes added, to broadcast against `like`."""
    return mask.reshape(*mask.shape, *[1] * (like.dim() - mask.dim()))


def sequence_of_tokens(cu_seqlens: Tensor, total: int) -> tuple[Tensor, Tensor, Tensor]:
    """For each packed token: its sequence, its index in that sequence, and whether it is in one at all."""
    edges = cu_seqlens.long().contiguous()
    token = torch.arange(total, device=edges.device)
    if edges.shape[0] < 2:
        return token * 0, token, token < 0
    sequence = (torch.searchsorted(edges, token, right=True) - 1).clamp(0, edges.shape[0] - 2)
    start = edges[sequence]
    return sequence, token - start, (token >= start) & (token < edges[sequence + 1])


def take_rows(pool: Tensor, rows: Tensor) -> Tensor:
    """`pool[rows]`, with junk for a row that is out of range."""
    if pool.shape[0] == 0:
        return pool.new_zeros((*rows.shape, *pool.shape[1:]))
    return pool[rows.clamp(0, pool.shape[0] - 1)]


def put_where(target: Tensor, index: tuple[Tensor, ...], values: Tensor, keep: Tensor) -> None:
    """`target[index] = values` for the rows in `keep`; the other rows' indices may be anything.

    A dropped row repeats a kept row's write. Clamping its index instead would race with a real
    write to that slot. If no row is kept, all rewrite the first slot with its own contents.
    """
    if target.numel() == 0 or values.numel() == 0:
        return
    if target.element_size() == 1:  # fp8 has few kernels of its own
        target, values = target.view(torch.uint8), values.view(torch.uint8)
    rows = torch.arange(keep.shape[0], device=keep.device)
    source = torch.where(keep, rows, torch.where(keep, rows, 0).amax())
    kept = keep[source]
    index = tuple(torch.where(kept, axis[source], 0) for axis in index)
    target[index] = torch.where(spread(kept, values), values[source], target[(0,) * len(index)])
