"""A step as a list of operators over views of memory. It keeps no intermediate result alive."""

import math
import weakref
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from offroad.ops import _recycling

PLAIN = (Tensor, torch.nn.Parameter)


class Unfit(Exception):
    """This step cannot be replayed. The text ends a sentence of the report."""


@dataclass(eq=False, slots=True)
class Memory:
    nbytes: int
    storage: Any = None  # None while it belongs to the step alone, and so may lie anywhere


@dataclass(frozen=True, slots=True)
class View:
    memory: Memory
    dtype: torch.dtype
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]

    @staticmethod
    def new(dtype: torch.dtype, shape: Sequence[int]) -> "View":
        strides = tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))
        return View(Memory(math.prod(shape) * dtype.itemsize), dtype, 0, tuple(shape), strides)

    @staticmethod
    def of(tensor: Tensor, memory: Memory | None = None) -> "View":
        if memory is None:
            memory = Memory(tensor.untyped_storage().nbytes(), tensor.untyped_storage())
        return View(memory, tensor.dtype, int(tensor.storage_offset()), tuple(tensor.shape), tensor.stride())

    def on(self, storage: Any, start: int = 0) -> Tensor:
        offset = self.offset + start // self.dtype.itemsize
        return torch.empty(0, dtype=self.dtype, device="cpu").set_(storage, offset, self.shape, self.strides)

    def laid_out(self, shape: Sequence[int], strides: Sequence[int], skip: int = 0) -> "View":
        return View(self.memory, self.dtype, self.offset + skip, tuple(shape), tuple(strides))

    def expanded(self, shape: tuple[int, ...]) -> "View":
        if shape == self.shape:
            return self
        strides = [0 if size == 1 else stride for size, stride in zip(self.shape, self.strides, strict=True)]
        return self.laid_out(shape, [0] * (len(shape) - len(strides)) + strides)

    def swapped(self, a: int, b: int) -> "View":
        shape, strides = list(self.shape), list(self.strides)
        shape[a], shape[b], strides[a], strides[b] = shape[b], shape[a], strides[b], strides[a]
        return self.laid_out(shape, strides)

    def squeezed(self) -> "View":
        """Equal for two views of the same items: the stride of an axis of one means nothing."""
        axes = [axis for axis, size in enumerate(self.shape) if size != 1]
        return self.laid_out([self.shape[axis] for axis in axes], [self.strides[axis] for axis in axes])

    def resized(self, axis: int, size: int) -> "View":
        return replace(self, shape=(*self.shape[:axis], size, *self.shape[axis + 1 :]))


class Node(NamedTuple):
    op: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    results: tuple[View | None, ...]  # None for one that is an argument, or is no tensor
    is_lowered: bool = True  # otherwise the operator itself is called


def mapped(value: Any, kind: Any, function: Callable[[Any], Any]) -> Any:
    """Quicker than torch's tree_map, and operators take nothing deeper than lists."""
    if isinstance(value, kind):
        return function(value)
    if type(value) is dict:
        return {key: mapped(item, kind, function) for key, item in value.items()}
    if isinstance(value, tuple | list):
        items = [mapped(item, kind, function) for item in value]
        if type(value) is list:
            return items
        return value._make(items) if hasattr(value, "_make") else tuple(items)
    return value


def found(value: Any, kind: Any) -> Iterator[Any]:
    for item in value.values() if type(value) is dict else value:
        if isinstance(item, kind):
            yield item
        elif isinstance(item, tuple | list) or type(item) is dict:
            yield from found(item, kind)


def written_by(op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> list[Any]:
    """The arguments that an operator may write."""
    if not op._schema.is_mutable:
        return []
    arguments = enumerate(op._schema.arguments)
    return [args[i] if i < len(args) else kwargs.get(each.name) for i, each in arguments if each.is_write]


def changed_by(node: Node) -> Iterator[View]:
    """All that a node may write. A function that is no operator may write any argument."""
    is_known = isinstance(node.op, torch._ops.OpOverload)
    return found((written_by(*node[:3]) if is_known else node[1:3], node.results), View)


class Trace:
    def __init__(self) -> None:
        self.nodes: list[Node] = []
        self._known: dict[int, tuple[weakref.ref[Any], Memory]] = {}

    def view(self, tensor: Tensor, is_new: bool = False) -> View:
        is_plain = type(tensor) in PLAIN and tensor.is_cpu and tensor.layout is torch.strided
        if not is_plain or tensor.is_conj() or tensor.is_neg() or tensor.is_quantized or tensor.is_nested:
            raise Unfit("it uses a tensor that is not plain CPU memory")
        storage = tensor.untyped_storage()
        known = self._known.get(id(storage))
        if known is None or known[0]() is not storage:
            known = self._known[id(storage)] = weakref.ref(storage), Memory(0, None if is_new else storage)
            if is_new:  # or it would seem to outlast the step
                _recycling.disown(storage)
        known[1].nbytes = max(known[1].nbytes, storage.nbytes())
        return View.of(tensor, known[1])

    def add(self, op: Any, args: Any, kwargs: Any, results: Sequence[Tensor | None]) -> Node:
        inputs = mapped(args, Tensor, self.view), mapped(kwargs, Tensor, self.view)
        self.nodes.append(Node(op, *inputs, tuple(x if x is None else self.view(x, True) for x in results)))
        return self.nodes[-1]

    def finish(self) -> list[Node]:
        """Memory that something else still holds stays where it is."""
        for reference, memory in self._known.values():
            memory.storage = reference()
        return self.nodes
