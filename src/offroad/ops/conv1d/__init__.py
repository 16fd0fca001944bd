"""Causal depthwise convolution, with carried state."""

from torch import Tensor

from offroad.ops._dispatch import Op, state_and_out
from offroad.ops.conv1d import native, portable, validate
from offroad.ops.conv1d.call import Call, empty_results

__all__ = ["conv1d"]

_op = Op(
    name="conv1d",
    call_type=Call,
    outputs=2,
    check_shapes=validate.check_shapes,
    check_values=validate.locate,
    empty_results=empty_results,
    portable=portable.run,
    native=native.kernel,
    writable=("state", "out"),
    written=state_and_out,
)


def conv1d(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    silu: bool = False,
    cu_seqlens: Tensor | None = None,
    seq_idx: Tensor | None = None,
    state: Tensor | None = None,
    slots: Tensor | None = None,
    null_slot: int = -1,
    has_history: Tensor | None = None,
    shift: bool = False,
    accepted: Tensor | None = None,
    ring_positions: Tensor | None = None,
    update: bool = False,
    return_state: bool = False,
    out: Tensor | None = None,
    _names: str = "",
) -> tuple[Tensor, Tensor | None]:
    """Convolve `x` (batch, dim, tokens) with `weight` (dim, width). Returns (out, final state or None).

    The last tap meets the current token, and `state` (slots, dim, columns) holds the tokens before
    the first. docs/ops.md describes every argument.
    """
    fields = (
        x, weight, bias, state, slots, cu_seqlens, seq_idx, has_history, accepted, ring_positions, out,
        int(null_slot), bool(silu), bool(shift), bool(update), bool(return_state), _names,
    )  # fmt: skip
    call = tuple.__new__(Call, fields)
    fresh, final = _op(call)
    return fresh if out is None else _op.as_result(call, out), final if return_state else None
