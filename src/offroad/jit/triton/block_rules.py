"""What a block pointer's arguments may be, whether its kernel is compiled or interpreted."""

from collections.abc import Iterable, Sized

_PADDINGS = {"": None, "zero": None, "nan": float("nan")}


def check_ranks(*lists: Sized) -> None:
    if len(set(map(len, lists))) > 1:
        raise ValueError("a block pointer's shape, strides, offsets and block_shape differ in length")


def check_axes(axes: Iterable[int], rank: int) -> None:
    if not set(axes) <= set(range(rank)):
        raise ValueError(f"boundary_check names an axis that a block of rank {rank} lacks")


def check_unmasked(mask: object, other: object = None) -> None:
    if mask is not None or other is not None:
        raise ValueError("a block pointer takes boundary_check and padding_option, not mask and other")


def padding(option: str | None) -> float | None:
    """What a load gives outside the bounds. None is zero."""
    if (option or "") not in _PADDINGS:
        raise ValueError(f'padding_option is "zero" or "nan", not {option!r}')
    return _PADDINGS[option or ""]
