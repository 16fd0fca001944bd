"""Memory for the native kernels' large results. The system clears fresh pages, which can outlast the kernel."""

import math
import sys

import torch
from torch import Tensor, UntypedStorage

from offroad.ops._modes import is_watched

_MOST_KEPT, _MOST_BYTES = 4, 192 << 20

# The storages of the latest results, oldest first.
_kept: list[UntypedStorage] = []


def _holders(storages: list[UntypedStorage], i: int) -> tuple[int, int]:
    return torch._C._storage_Use_Count(storages[i]._cdata), sys.getrefcount(storages[i])


_UNHELD = _holders([UntypedStorage(0, device="cpu")], 0)


def empty(like: Tensor, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    """`like.new_empty`, in the memory of an earlier result of that size which nothing holds any more."""
    size = math.prod(shape) * dtype.itemsize
    if size > _MOST_BYTES or is_watched():
        return like.new_empty(shape, dtype=dtype)
    storages = _take_all()
    free = [
        i for i in range(len(storages)) if storages[i].nbytes() == size and _holders(storages, i) == _UNHELD
    ]
    # Another process may hold shared memory, and `.numpy()` fixes a storage's size for good.
    if free and not storages[free[-1]].is_shared() and storages[free[-1]].resizable():
        result = like.new_empty(0, dtype=dtype).set_(storages.pop(free[-1])).resize_(shape)
    else:
        result = like.new_empty(shape, dtype=dtype)
    storages.append(result.untyped_storage())
    while len(storages) > _MOST_KEPT or sum(storage.nbytes() for storage in storages) > _MOST_BYTES:
        del storages[0]
    _kept[:] = storages
    return result


def disown(storage: UntypedStorage) -> None:
    """Lets it be freed once its tensors are."""
    _kept.extend([kept for kept in _take_all() if kept is not storage])


def _take_all() -> list[UntypedStorage]:
    """One at a time, so that no two threads get the same one."""
    taken = []
    try:
        while True:
            taken.append(_kept.pop(0))
    except IndexError:
        return taken
