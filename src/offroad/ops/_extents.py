"""Where a strided view lies in its storage."""

from collections.abc import Sequence

Extent = tuple[int, int]


def reach(shape: Sequence[int], strides: Sequence[int]) -> int:
    """The items of storage from its first to its last."""
    if 0 in shape:
        return 0
    return 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))


def extent(offset: int, shape: Sequence[int], strides: Sequence[int], itemsize: int) -> Extent:
    """From its first byte to past its last."""
    items = reach(shape, strides)
    return (offset * itemsize, (offset + items) * itemsize) if items else (0, 0)


def overlap(a: Extent, b: Extent) -> bool:
    return a[0] < b[1] and b[0] < a[1]
