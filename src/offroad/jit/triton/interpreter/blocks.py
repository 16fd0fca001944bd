"""Block pointers, which many published kernels use and Triton 3.9 no longer has."""

import dataclasses
import operator
from collections.abc import Callable
from typing import Any, Self

import numpy as np
import triton.language as tl
from triton.runtime.interpreter import TensorHandle

from offroad.jit.triton import block_rules
from offroad.jit.triton.interpreter.language import plain


def _integers(values: Any) -> tuple[int, ...]:
    values = plain(values)
    is_many = isinstance(values, tuple | list | tl.tuple)
    return tuple(operator.index(plain(value)) for value in (values if is_many else [values]))


@dataclasses.dataclass(frozen=True)
class BlockPointer:
    base: Any
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offsets: tuple[int, ...]
    block_shape: tuple[int, ...]

    @property
    def dtype(self) -> Any:
        return self.base.dtype

    type = dtype

    def advance(self, offsets: Any) -> Self:
        pairs = zip(self.offsets, _integers(offsets), strict=True)
        return dataclasses.replace(self, offsets=tuple(start + step for start, step in pairs))

    def store(self, *args: Any, **kwargs: Any) -> Any:
        return tl.store(self, *args, **kwargs)

    def spread(self, boundary_check: Any) -> tuple[Any, Any]:
        """A plain pointer to each element, and the mask of those within the checked bounds."""
        indices = np.ix_(*(np.arange(n) + at for n, at in zip(self.block_shape, self.offsets, strict=True)))
        steps = sum(index * stride for index, stride in zip(indices, self.strides, strict=True))
        size = max(self.dtype.element_ty.primitive_bitwidth // 8, 1)
        addresses = (self.base.handle.data.item() + steps * size).astype(np.uint64)
        inside = np.ones(self.block_shape, bool)
        axes = _integers(() if plain(boundary_check) is None else boundary_check)
        block_rules.check_axes(axes, len(self.shape))
        for axis in axes:
            inside &= (indices[axis] >= 0) & (indices[axis] < self.shape[axis])
        return self._block(addresses, self.dtype), self._block(inside, tl.int1)

    def _block(self, data: Any, dtype: Any) -> Any:
        return tl.tensor(TensorHandle(data, dtype), tl.block_type(dtype, list(self.block_shape)))


def make(base: Any, shape: Any, strides: Any, offsets: Any, block_shape: Any, order: Any) -> BlockPointer:
    """`order` only helps the compiler to lay the block out."""
    numbers = [_integers(each) for each in (shape, strides, offsets, block_shape)]
    block_rules.check_ranks(*numbers)
    return BlockPointer(base, *numbers)


def advance(base: BlockPointer, offsets: Any) -> BlockPointer:
    return base.advance(offsets)


def load(
    original: Callable[..., Any],
    pointer: Any,
    mask: Any = None,
    other: Any = None,
    boundary_check: Any = (),
    padding_option: Any = "",
    **hints: Any,
) -> Any:
    if isinstance(pointer, BlockPointer):
        block_rules.check_unmasked(mask, other)
        pointer, mask = pointer.spread(boundary_check)
        other = block_rules.padding(plain(padding_option))
    return original(pointer, mask, other, **hints)


def store(
    original: Callable[..., Any],
    pointer: Any,
    value: Any,
    mask: Any = None,
    boundary_check: Any = (),
    **hints: Any,
) -> Any:
    if isinstance(pointer, BlockPointer):
        block_rules.check_unmasked(mask)
        pointer, mask = pointer.spread(boundary_check)
    return original(pointer, value, mask, **hints)
