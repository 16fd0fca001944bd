"""A twin of a model's cache whose tensors never move, so that a recorded step can use it."""

import copy
import functools
import mmap
import sys
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from transformers import cache_utils

from offroad.ops import _extension
from offroad.speedups.steps.trace import PLAIN, Unfit

_KNOWN_LAYERS = {
    "DummyLayer",
    "DynamicLayer",
    "DynamicSlidingWindowLayer",
    "LinearAttentionLayer",
    "LinearAttentionAndFullAttentionLayer",
    "LinearAttentionAndSlidingWindowAttentionLayer",
}
_GROWING = ("keys", "values")
_OF_GROWTH = (*_GROWING, "cumulative_length", "_shared", "_is_updated")

Slot = tuple[dict[Any, Any], Any]  # where a tensor is kept


def _parts(cache: Any) -> list[Any]:
    """The cache that grows comes first."""
    is_pair = type(cache) is cache_utils.EncoderDecoderCache
    return [cache.self_attention_cache, cache.cross_attention_cache] if is_pair else [cache]


def classes(cache: Any) -> set[type]:
    return {type(cache), *(type(each) for part in _parts(cache) for each in (part, *part.layers))}


def layers(cache: Any) -> list[Any]:
    """Those of the cache that grows."""
    return _parts(cache)[0].layers


def _growing(cache: Any) -> list[Any]:
    return [
        x
        for x in layers(cache)
        if isinstance(x, cache_utils.DynamicLayer) and x.is_initialized and x.keys.dim() == 4
    ]


def _fields(cache: Any) -> Iterator[Slot]:
    """All that the cache and its layers hold, but for what grows."""
    growing = set(map(id, _growing(cache)))
    for holder in (each for part in _parts(cache) for each in (part, *part.layers)):
        skipped = _OF_GROWTH if id(holder) in growing else ("layers", "_is_user_defined")
        for name, value in vars(holder).items():
            if type(value) is dict:
                yield from ((value, key) for key in value)
            elif name not in skipped:
                yield vars(holder), name


def _states(cache: Any) -> list[Slot]:
    return [(table, key) for table, key in _fields(cache) if isinstance(table[key], Tensor)]


def _describe(value: Any) -> Any:
    if isinstance(value, Tensor):
        if type(value) not in PLAIN or not value.is_cpu:
            raise Unfit("its cache is not in plain CPU memory")
        return value.shape, value.dtype
    return repr(value)


def signature(cache: Any) -> tuple[Any, ...]:
    """Equal for any two caches that one mirror can stand for."""
    for part in _parts(cache):
        if type(part) is not cache_utils.DynamicCache or part.offloading:
            raise Unfit(
                f"its cache is a {'offloaded cache' if type(part) is cache_utils.DynamicCache else type(part).__name__}"
            )
        for layer in part.layers:
            if type(layer).__module__ != cache_utils.__name__ or type(layer).__name__ not in _KNOWN_LAYERS:
                raise Unfit(f"its cache has a {type(layer).__name__}")
            if getattr(layer, "record_past", False):
                raise Unfit("its cache keeps past states, to be rolled back")
    return (
        tuple(type(layer) for part in _parts(cache) for layer in part.layers),
        tuple(_describe(getattr(layer, name)[:, :, :0]) for layer in _growing(cache) for name in _GROWING),
        tuple((key, _describe(table[key])) for table, key in _fields(cache)),
        repr(getattr(cache, "is_updated", None)),
    )


def length(cache: Any) -> int | None:
    """None if nothing in the cache grows."""
    lengths = {layer.get_seq_length() for layer in _growing(cache)}
    if len(lengths) > 1:
        raise Unfit("the layers of its cache differ in length")
    return lengths.pop() if lengths else None


def _copied(holder: Any) -> Any:
    twin = copy.copy(holder)
    vars(twin).update({name: x.copy() for name, x in vars(holder).items() if type(x) in (dict, list)})
    return twin


def duplicate(cache: Any) -> Any:
    """A step does not change the copy: it replaces keys and values, and writes only the other states."""
    twin = _copied(cache)
    if len(parts := _parts(cache)) > 1:
        twin.self_attention_cache, twin.cross_attention_cache = map(duplicate, parts)
        return twin
    twin.layers = list(map(_copied, cache.layers))
    for table, key in _states(twin):
        table[key] = table[key].clone()
    return twin


def newest(cache: Any) -> list[Tensor]:
    """What the last step wrote."""
    rows = [getattr(layer, name)[:, :, -1:] for layer in _growing(cache) for name in _GROWING]
    sizes = [torch.tensor([layer.keys.shape[2], layer.get_seq_length()]) for layer in _growing(cache)]
    return [*rows, *sizes, *(table[key] for table, key in _states(cache))]


class _Reserved:
    """Added to a layer whose keys and values have room for tokens to come. A sliding window is the mask's job."""

    is_compileable = True
    keys: Tensor
    values: Tensor
    _shared: Tensor  # the place of the new token
    _is_updated = False

    def update(self, keys: Tensor, values: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        if self._is_updated:
            raise Unfit("it adds to a layer of its cache twice")
        self._is_updated = True
        return self.keys.index_copy_(2, self._shared, keys), self.values.index_copy_(2, self._shared, values)

    def get_seq_length(self) -> Tensor:
        return self._shared[0] + int(self._is_updated)

    def get_mask_sizes(self, query_length: int) -> tuple[int, int]:
        return self.keys.shape[2], 0

    def get_max_length(self) -> int:
        return self.keys.shape[2]


@functools.cache
def _reserved(kind: type) -> type:
    added = {name: value for name, value in vars(_Reserved).items() if not name.startswith("__")}
    return type(kind.__name__, (kind,), added)


def _reserve(like: Tensor, capacity: int) -> tuple[Tensor, Callable[[], Any]]:
    """Zeros that take no memory until they are written, and a function that makes them so again."""
    shape = torch.Size((*like.shape[:2], capacity, like.shape[3]))
    if sys.platform != "linux" or not shape.numel():
        return (zeros := like.new_zeros(shape)), zeros.zero_
    pages = mmap.mmap(-1, shape.numel() * like.itemsize, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    return torch.frombuffer(pages, dtype=like.dtype).view(shape), lambda: pages.madvise(mmap.MADV_DONTNEED)


def _users(tensor: Tensor) -> int:
    return torch._C._storage_Use_Count(tensor.untyped_storage()._cdata)


class Mirror:
    """While it is attached to a cache, that cache holds views of the mirror's tensors."""

    def __init__(self, cache: Any, capacity: int) -> None:
        self.capacity, self.length = capacity, 0
        self.cache = duplicate(cache)
        self._place = torch.zeros(1, dtype=torch.int64, device="cpu")
        self._states = [table[key] for table, key in _states(self.cache)]
        self._layers = _growing(self.cache)
        self._clears = []
        for layer in self._layers:
            for name in _GROWING:
                vars(layer)[name], clear = _reserve(getattr(layer, name), capacity)
                self._clears.append(clear)
            layer.__class__, layer._shared = _reserved(layer.__class__), self._place
        self.reserved = [getattr(layer, name) for layer in self._layers for name in _GROWING]
        self.tensors = [*self.reserved, *self._states]
        self.writable = [*self.tensors, self._place]
        self._host: list[Any] = []
        self.is_read = True
        self._users: list[int] = []
        self.is_spent = False  # the program has kept a view of its tensors, which must not change
        self._lent: list[tuple[dict[Any, Any], Any, Tensor, Tensor]] = []
        self._views: list[tuple[Tensor, Tensor]] = []
        self._layouts = b""  # of all that the cache is shown

    def contents(self) -> list[Any]:
        """A step that changes any of this in Python cannot be replayed."""
        fields = (table[key] for table, key in _fields(self.cache))
        grown = (getattr(layer, name) for layer in self._layers for name in _GROWING)
        return [id(value) if isinstance(value, Tensor) else repr(value) for value in (*fields, *grown)]

    def attach(self, cache: Any, source: Any, is_read: bool = True) -> None:
        """Takes the values of `source`: the cache, or an earlier copy. Unless it `is_read`, it waits for `detach`."""
        self.is_read, self._users = is_read, list(map(_users, self.tensors))
        for clear in self._clears:
            clear()
        self.length = length(source) or 0
        self._place.fill_(self.length)
        for ours, theirs in zip(self._layers, _growing(source), strict=True):
            for name in _GROWING:
                held = getattr(theirs, name)
                getattr(ours, name)[:, :, self.length - held.shape[2] : self.length] = held
        for ours, (table, key) in zip(self._states, _states(source), strict=True):
            ours.copy_(table[key])
        self._host = _growing(cache)
        self._lent = [
            (*slot, slot[0][slot[1]], ours.detach())
            for slot, ours in zip(_states(cache), self._states, strict=True)
        ]
        for table, key, _, ours in self._lent:
            table[key] = ours
        self._show()

    def end_step(self) -> None:
        """A recording ends with this, and `advance` follows each replay."""
        self._place += 1

    def advance(self) -> None:
        if self._layers:
            self.length += 1
            if self.is_read:
                self._show()

    def _show(self) -> None:
        self._views, end = [], self.length
        for ours, theirs in zip(self._layers, self._host, strict=True):
            first = 0
            if ours.is_sliding:
                first, theirs.cumulative_length = max(end - ours.sliding_window + 1, 0), end
            theirs.keys, theirs.values = views = (
                ours.keys.narrow(2, first, end - first),
                ours.values.narrow(2, first, end - first),
            )
            self._views.append(views)
        self._layouts = self._shown_layouts()

    def _shown_layouts(self) -> bytes:
        views = [view for pair in self._views for view in pair]
        return _extension.module.layouts((*views, *(ours for *_, ours in self._lent)))

    def is_attached(self) -> bool:
        """Not if the program has given the cache other tensors."""
        pairs = zip(self._host, self._views, strict=True)
        is_shown = all(layer.keys is keys and layer.values is values for layer, (keys, values) in pairs)
        if self.is_read and self._shown_layouts() != self._layouts:  # as by `keys.data = ...`
            return False
        return is_shown and all(table.get(key) is ours for table, key, _, ours in self._lent)

    def detach(self) -> None:
        """Gives the cache tensors of its own again."""
        if self._host and not self.is_read:  # Ctrl-C may have cut `attach` short
            self._show()
        self._views = []
        self._return_states()
        self.is_spent |= any(map(self._is_kept, range(len(self.reserved), len(self.tensors))))
        slots = [(vars(layer), name) for layer in self._host for name in _GROWING]
        for position, (table, name) in enumerate(slots):
            if isinstance(table[name], Tensor):
                table[name] = table[name].clone(memory_format=torch.contiguous_format)
            if self._is_kept(position):
                self.is_spent = True
            else:
                self._clears[position]()
        self._host = []

    def _return_states(self) -> None:
        for table, key, theirs, ours in self._lent:
            if key in table and table[key] is ours and ours.shape == theirs.shape:
                table[key] = theirs.copy_(ours)
        self._lent = []

    def _is_kept(self, position: int) -> bool:
        return _users(self.tensors[position]) > self._users[position]
