"""Rotary position embedding."""

from torch import Tensor

from offroad.ops._dispatch import Op
from offroad.ops.rotary import portable
from offroad.ops.rotary.call import Call, check_shapes, empty_results, locate

__all__ = ["rotary"]

_op = Op(
    name="rotary",
    call_type=Call,
    outputs=1,
    check_shapes=check_shapes,
    check_values=locate,
    empty_results=empty_results,
    portable=portable.run,
)


def rotary(
    x: Tensor,
    cos: Tensor,
    sin: Tensor,
    *,
    offsets: Tensor | int = 0,
    cu_seqlens: Tensor | None = None,
    max_seqlen: int | None = None,
    interleaved: bool = False,
    conjugate: bool = False,
    _names: str = "",
) -> Tensor:
    """A copy of `x` (batch, tokens, heads, dim) with the first `2 * cos.shape[1]` dims of each head rotated.

    A token's position is its index in its sequence plus that sequence's offset. docs/ops.md has the rest.
    """
    each, common = (offsets, 0) if isinstance(offsets, Tensor) else (None, int(offsets))
    longest = None if max_seqlen is None else int(max_seqlen)
    return _op(
        Call(x, cos, sin, each, cu_seqlens, common, longest, bool(interleaved), bool(conjugate), _names)
    )[0]
