"""Memory for a stream's cache. Each chunk needs 400 MB, and fresh pages cost more than filling them."""

import math
import mmap
import weakref
from collections import deque
from contextlib import suppress

import torch
from torch import Tensor

from offroad.patches.token2wav import eager

# Each model's unused blocks: two, as a chunk reads one and fills another. Kept apart, so never pickled.
_spare: weakref.WeakKeyDictionary[object, deque[mmap.mmap]] = weakref.WeakKeyDictionary()


def _block(spare: deque[mmap.mmap], size: int) -> mmap.mmap:
    with suppress(IndexError):
        if len(block := spare.pop()) >= size:
            return block
    block = mmap.mmap(-1, 2 * size, mmap.MAP_PRIVATE)  # room to grow: untouched pages are free
    with suppress(AttributeError, OSError):
        block.madvise(mmap.MADV_HUGEPAGE)
    return block


def empty(owner: object, like: Tensor, *shape: int) -> Tensor:
    """As `like.new_empty`."""
    if not (eager.is_cpu_inference(like) and all(shape) and hasattr(mmap, "MAP_PRIVATE")):
        return like.new_empty(shape)
    spare, size = _spare.setdefault(owner, deque(maxlen=2)), math.prod(shape) * like.element_size()
    block = _block(spare, size)
    lent = memoryview(block)[:size]  # lives exactly as long as the tensor's storage
    weakref.finalize(lent, spare.append, block)
    return torch.frombuffer(lent, dtype=like.dtype).view(shape)
