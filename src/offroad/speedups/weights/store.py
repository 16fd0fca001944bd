"""The memory behind a weight and its views: rounded rows, or floats while it is being written."""

import copy
import ctypes
import math
import mmap
import sys
import threading
import warnings
import weakref
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from offroad.ops.linear.rounding import Quantized, rounded
from offroad.speedups.weights import accounts

_PAGE_OUT = 21  # Linux's MADV_PAGEOUT, which loses no data

# The one store that was written last, and so may be written again. It is rounded when another is written.
_latest: "weakref.ref[Store] | None" = None
# Held for a whole write, or another thread's write would round the store in the middle of it.
lock = threading.RLock()


@dataclass
class Family:
    """What a weight shares with its copies, and with the values that replace it."""

    is_read: bool = False  # the program has had rounded values as floats, and may compute new ones from them


class _Token(torch.UntypedStorage):
    """Stands for a store's memory where only its identity and its size matter."""

    claimed = 0

    def nbytes(self) -> int:
        return self.claimed


def detached(floats: Tensor) -> Tensor:
    """It shares their version even inside an operator, where that key is off."""
    with torch._C._SetExcludeDispatchKeyGuard(torch._C.DispatchKey.ADInplaceOrView, False):
        return floats.detach()


class _Source:
    """Floats that were rounded, which the program may still hold and write. This does not keep them alive."""

    def __init__(self, floats: Tensor) -> None:
        self._storage = weakref.ref(floats.untyped_storage())
        self._layout = floats.storage_offset(), floats.shape, floats.stride()
        self._counter = detached(floats)
        self._counter.data = floats.new_empty(0)  # it goes on sharing their version
        self._version = floats._version

    def is_written(self) -> bool:
        return self._counter._version != self._version

    def floats(self) -> Tensor | None:
        storage = self._storage()
        return None if storage is None else self._counter.new_empty(0).set_(storage, *self._layout)


# Nothing that changes within these changes a product, so a replay need not watch them.
SEALED = (Quantized, Family, _Token, _Source)


class Store:
    """Matrices of `shape`, contiguous. `by_columns` says which way products read them, or is None if unknown."""

    def __init__(self, floats: Tensor, bits: int, by_columns: bool | None) -> None:
        self.shape, self.dtype, self.bits, self.by_columns = floats.shape, floats.dtype, bits, by_columns
        self.values: Tensor | Quantized = floats
        self.why_whole: str | None = None
        self.is_exact = True  # the floats have never been rounded
        self.family = Family()
        self.is_used = False  # by a product
        self.name = ""
        self.lent: Tensor | None = None  # floats that a writer of files is reading
        self.source: _Source | None = None
        self._make_token()
        self._wait()

    def _make_token(self) -> None:
        self.token = _Token(1)
        self.token.claimed = self.shape.numel() * self.dtype.itemsize

    def succeed(self, earlier: "Store") -> None:
        """These values may be the earlier ones with a change that rounding would lose."""
        self.name, self.family = earlier.name, earlier.family
        if self.family.is_read:
            self.keep_whole(accounts.CHANGED)

    def _wait(self) -> None:
        global _latest
        with lock:
            if _latest is not None and (earlier := _latest()) is not None and earlier is not self:
                earlier.settle()
            _latest = weakref.ref(self)

    def copied(self, dtype: torch.dtype) -> "Store":
        self.follow_source()
        twin = copy.copy(self)
        twin.dtype, twin.lent, twin.source = dtype, None, None
        twin._make_token()
        if isinstance(self.values, Tensor):  # rounded rows are never written, and so are shared
            twin.values = self.values.to(dtype, copy=True)
        return twin

    def settle(self) -> None:
        if isinstance(self.values, Tensor):
            with lock:
                self._round()

    def _round(self) -> None:
        floats = self.values
        if not isinstance(floats, Tensor) or self.why_whole or self.by_columns is None:
            return
        with torch._C._DisableTorchDispatch(), torch.inference_mode(False), torch.no_grad():
            if not all(map(math.isfinite, floats.aminmax())):  # rounding would spread it to its neighbours
                self.why_whole = accounts.NOT_FINITE
                return
            self.source = None if floats.is_inference() else _Source(floats)
            self.values = rounded((floats.mT if self.by_columns else floats).flatten(0, -2), self.bits)
        self.is_exact = False
        _release_mapped(floats)
        accounts.note_rounding(floats.nbytes)

    def follow_source(self) -> None:
        """Honours a write to the tensor that the weight was made from."""
        if (source := self.source) is None or not source.is_written():
            return
        with lock, torch._C._DisableTorchDispatch(), torch.inference_mode(False):
            floats, self.source, self.lent = source.floats(), None, None
            if floats is None:
                warnings.warn(accounts.LOST.format(self.name or "a weight"), RuntimeWarning, stacklevel=2)
            else:
                self.values = floats
                self.keep_whole(accounts.CHANGED)

    def floats(self, first: int = 0, count: int | None = None) -> tuple[Tensor, int]:
        """Contiguous values that cover these items, and how many items lie before them."""
        self.follow_source()
        if isinstance(self.values, Tensor):
            return self.values, 0
        height, width = self.shape[-2:]
        unit = height * width if self.by_columns else width
        begin, end = first // unit, -(-(first + (self.shape.numel() if count is None else count)) // unit)
        if not self.by_columns:
            return self._widened(begin, end), begin * unit
        return self._widened(begin * width, end * width).view(-1, width, height).mT.contiguous(), begin * unit

    def _widened(self, begin: int, end: int) -> Tensor:
        assert isinstance(self.values, Quantized)
        step = max((1 << 20) // self.values.shape[1], 1)
        out = torch.empty((end - begin, self.values.shape[1]), dtype=self.dtype, device="cpu")
        for row in range(begin, end, step):
            out[row - begin : row - begin + step] = self.values._values(slice(row, min(row + step, end)))
        return out

    def open(self, discards: bool = False) -> None:
        """Makes it floats, to be written. With `discards`, all of them will be."""
        if not discards:
            self.follow_source()
        self.lent = self.source = None
        if self.why_whole == accounts.NOT_FINITE:  # perhaps only until it is loaded
            self.why_whole = None
        if isinstance(self.values, Quantized):
            with torch.inference_mode(False):
                blank = torch.empty(self.shape, dtype=self.dtype, device="cpu")
                self.values = blank if discards else self.floats()[0].view(self.shape)
        if discards and self.why_whole != accounts.PINNED:
            self.why_whole, self.is_exact = None, True
        self._wait()

    def keep_whole(self, why: str) -> None:
        if self.why_whole not in (why, accounts.PINNED):
            self.why_whole = why
            accounts.note_whole(self.name, why)

    def rows(self, offset: int, shape: Sequence[int], strides: Sequence[int]) -> Quantized | None:
        """The rows of a view as (outputs, depth), or as (matrices, outputs, depth), if they are rounded that way."""
        (height, width), (outputs, depth) = self.shape[-2:], shape[-2:]
        matrix, within = divmod(offset, height * width)
        if tuple(strides[-2:]) == (width, 1) and depth == width and within % width == 0:
            by_columns, first, each = False, offset // width, height
        elif tuple(strides[-2:]) == (1, width) and depth == height and within + outputs <= width:
            by_columns, first, each = True, matrix * width + within, width
        else:
            return None
        if len(shape) == 3 and (outputs != each or within or strides[0] != height * width):
            return None
        self.follow_source()
        if not self.is_used:
            if self.by_columns is not by_columns and isinstance(self.values, Quantized):
                self.open()
            self.is_used, self.by_columns = True, by_columns
        self.settle()
        self.lent = None
        if self.by_columns is not by_columns or not isinstance(self.values, Quantized):
            return None
        count = math.prod(shape[:-1])
        return self.values if count == self.values.shape[0] else self.values._rows(first, first + count)


def _release_mapped(floats: Tensor) -> None:
    """A checkpoint's pages would stay in this process for as long as any weight is mapped from its file."""
    if sys.platform == "linux" and not floats.untyped_storage().resizable():
        start = floats.data_ptr() // mmap.PAGESIZE * mmap.PAGESIZE
        ctypes.CDLL(None).madvise(ctypes.c_void_p(start), ctypes.c_size_t(floats.nbytes), _PAGE_OUT)
