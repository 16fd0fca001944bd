"""Block pointers for the front end. Many published kernels use them, and Triton 3.9 no longer has them."""

from dataclasses import dataclass
from typing import Any

import triton.language as tl
from triton.language import core

from offroad.jit.triton import block_rules

ARE_GONE = "removed" in (getattr(tl, "make_block_ptr", None).__doc__ or "")


def _plain(value: Any) -> Any:
    return value.value if isinstance(value, tl.constexpr) else value


def _listed(values: Any) -> list[Any]:
    values = _plain(values)
    return [_plain(each) for each in (values if isinstance(values, tuple | list | tl.tuple) else [values])]


def _wide(values: Any, semantic: Any) -> list[Any]:
    return [semantic.cast(semantic.to_tensor(each), tl.int64) for each in _listed(values)]


@dataclass(frozen=True)
class _Type(core.base_type):  # type: ignore[misc]
    """A value is its base, and then its shape, strides and offsets."""

    base: Any
    block_shape: tuple[int, ...]

    @property
    def element_ty(self) -> Any:
        return self.base.element_ty

    @property
    def _parts(self) -> list[Any]:
        return [self.base, *[tl.int64] * (3 * len(self.block_shape))]

    def _flatten_ir_types(self, builder: Any, out: list[Any]) -> None:
        for part in self._parts:
            part._flatten_ir_types(builder, out)

    def _unflatten_ir(self, handles: list[Any], cursor: int) -> tuple["_BlockPointer", int]:
        parts = [tl.tensor(handles[cursor + at], kind) for at, kind in enumerate(self._parts)]
        return _BlockPointer(parts, self.block_shape), cursor + len(parts)

    def mangle(self) -> str:
        return f"BP{self.base.mangle()}_{'_'.join(map(str, self.block_shape))}BP"


class _BlockPointer(core.base_value):  # type: ignore[misc]
    def __init__(self, parts: list[Any], block_shape: tuple[int, ...]) -> None:
        self.parts, self.block_shape = parts, block_shape
        self.type = self.dtype = _Type(parts[0].type, block_shape)

    def _set_name(self, builder: Any, name: str) -> None:
        """Names only help a reader of the IR."""

    def _flatten_ir(self, handles: list[Any]) -> None:
        handles.extend(part.handle for part in self.parts)

    def advance(self, offsets: Any, _semantic: Any = None) -> "_BlockPointer":
        rank = len(self.block_shape)
        pairs = zip(self.parts[-rank:], _wide(offsets, _semantic), strict=True)
        return _BlockPointer(
            [*self.parts[:-rank], *(_semantic.add(*pair, False) for pair in pairs)], self.block_shape
        )

    def store(self, *args: Any, _semantic: Any = None, **kwargs: Any) -> Any:
        return _store(self, *args, _semantic=_semantic, **kwargs)

    def spread(self, boundary_check: Any, semantic: Any) -> tuple[Any, Any]:
        """A plain pointer to each element, and the mask of those within the checked bounds."""
        (pointers, *numbers), rank, mask = self.parts, len(self.block_shape), None
        checked = [] if _plain(boundary_check) is None else _listed(boundary_check)
        block_rules.check_axes(checked, rank)
        for axis, length in enumerate(self.block_shape):
            size, stride, start = numbers[axis::rank]
            places = semantic.add(semantic.cast(semantic.arange(0, length), tl.int64), start, False)
            for other in (other for other in range(rank) if other != axis):
                places = semantic.expand_dims(places, other)
            pointers = semantic.add(pointers, semantic.mul(places, stride, False), False)
            if axis in checked:
                inside = semantic.and_(
                    semantic.greater_equal(places, semantic.to_tensor(0)), semantic.less_than(places, size)
                )
                mask = inside if mask is None else semantic.and_(mask, inside)
        return pointers, mask


@core.builtin  # type: ignore[untyped-decorator]
def _make(
    base: Any, shape: Any, strides: Any, offsets: Any, block_shape: Any, order: Any, _semantic: Any = None
) -> Any:
    """`order` only helps a GPU's compiler to lay the block out."""
    sizes, numbers = (
        tuple(_listed(block_shape)),
        [_wide(each, _semantic) for each in (shape, strides, offsets)],
    )
    block_rules.check_ranks(sizes, *numbers)
    return _BlockPointer([base, *(number for each in numbers for number in each)], sizes)


@core.builtin  # type: ignore[untyped-decorator]
def _advance(base: Any, offsets: Any, _semantic: Any = None) -> Any:
    return base.advance(offsets, _semantic)


@core.builtin  # type: ignore[untyped-decorator]
def _load(
    pointer: Any,
    mask: Any = None,
    other: Any = None,
    boundary_check: Any = (),
    padding_option: Any = "",
    _semantic: Any = None,
    **rest: Any,
) -> Any:
    if isinstance(pointer, _BlockPointer):
        block_rules.check_unmasked(_plain(mask), _plain(other))
        pointer, mask = pointer.spread(boundary_check, _semantic)
        other = None if mask is None else block_rules.padding(_plain(padding_option))
    return core.load(pointer, mask, other, _semantic=_semantic, **rest)


@core.builtin  # type: ignore[untyped-decorator]
def _store(
    pointer: Any, value: Any, mask: Any = None, boundary_check: Any = (), _semantic: Any = None, **rest: Any
) -> Any:
    if isinstance(pointer, _BlockPointer):
        block_rules.check_unmasked(_plain(mask))
        pointer, mask = pointer.spread(boundary_check, _semantic)
    return core.store(pointer, value, mask, _semantic=_semantic, **rest)


_OURS = {"make_block_ptr": _make, "advance": _advance, "load": _load, "store": _store}


def in_place_of(function: Any) -> Any:
    name = getattr(function, "__name__", "")
    return _OURS[name] if name in _OURS and function is getattr(core, name) else function
