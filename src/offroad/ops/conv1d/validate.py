"""The rules for a conv1d call. csrc/conv1d/bind.cpp holds the same ones, without the words."""

from typing import NamedTuple

import torch
from torch import Tensor

from offroad.ops._checks import FLOATS, INTEGERS, Checks
from offroad.ops.conv1d.call import Call

_PER_SEQUENCE = ("slots", "accepted", "ring_positions", "has_history")


def check_shapes(call: Call) -> None:
    check = Checks(call)
    check.tensors()
    for field in ("x", "weight", "bias", "state", "out"):
        check.dtype(field, FLOATS)
    for field in ("slots", "cu_seqlens", "seq_idx", "accepted", "ring_positions"):
        check.dtype(field, INTEGERS)
    check.dtype("has_history", [torch.bool])

    check.shape("cu_seqlens", ["batch + 1"])
    if call.cu_seqlens is None:
        check.shape("x", ["batch", "dim", "tokens"], ["batch", "dim"])
    else:
        check.shape("x", ["tokens", "dim"])
    batch, dim = call.batch, call.x.shape[1]
    check.that(batch >= 0, "{cu_seqlens} is empty")
    check.shape("weight", [dim, "width"])
    check.that(call.lag >= 0, "{weight} has a width of 0")
    check.shape("bias", [dim])
    check.shape("out", call.x.shape)
    check.writable("out")
    for field in _PER_SEQUENCE:
        check.shape(field, [batch])
    for field in (*_PER_SEQUENCE, "update"):
        check.needs(field, "state")
    if call.seq_idx is not None:
        check.shape("x", ["batch", "dim", "tokens"])
        check.shape("seq_idx", [batch, call.x.shape[2]])
        check.at_most_one("seq_idx", "return_state")
        check.at_most_one("seq_idx", "update")
    if call.state is not None:
        _check_state(check, call, call.state)


def _check_state(check: Checks, call: Call, state: Tensor) -> None:
    check.shape("state", ["slots", call.x.shape[1], "columns"])
    check.at_most_one("shift", "accepted", "ring_positions")
    needed = call.lag if call.ring_positions is None else max(call.lag, 1)
    if state.shape[2] < needed:
        check.fail(f"{{state}} has {state.shape[2]} columns, but {{weight}} needs {needed}")
    if call.slots is None and state.shape[0] < call.batch:
        check.fail(f"{{state}} has {state.shape[0]} slots, too few for a batch of {call.batch}")
    if call.update:
        check.writable("state")


class Sequences(NamedTuple):
    """Tensors of shape (batch,). The masks are None where they would hold for every sequence."""

    start: Tensor  # among all tokens, laid end to end
    length: Tensor
    slot: Tensor
    live: Tensor | None  # neither skipped nor out of range
    valid: Tensor | None  # False where a value is out of range, which on the CPU has raised instead


def locate(call: Call) -> Sequences:
    """Check the values of the index tensors, and work out where the tokens are."""
    check = Checks(call)
    number = torch.arange(call.batch, device=call.x.device)
    if call.cu_seqlens is None:
        tokens = call.x.shape[2] if call.x.dim() == 3 else 1
        start, length = number * tokens, torch.full_like(number, tokens)
    else:
        start, length = check.spans("cu_seqlens", call.x.shape[0])

    slot, live = number, None
    if call.slots is not None and call.state is not None:
        slot = call.slots.long()
        live = (slot >= 0) & (slot != call.null_slot)
        most = call.state.shape[0] - 1
        check.each(
            ~live | (slot <= most),
            lambda i: f"{{slots}}[{i}] = {int(slot[i])} is out of range: {{state}} has {most + 1} slots",
        )
    if call.ring_positions is not None:
        position = call.ring_positions if live is None else torch.where(live, call.ring_positions, 0)
        check.each(position >= 0, lambda i: f"{{ring_positions}}[{i}] = {int(position[i])} is negative")
    if call.accepted is not None:
        _check_speculation(check, call, length if live is None else length * live)

    if check.valid is not None:
        live = check.valid if live is None else live & check.valid
    return Sequences(start, length, slot, live, check.valid)


def _check_speculation(check: Checks, call: Call, length: Tensor) -> None:
    assert call.accepted is not None and call.state is not None
    accepted, columns = call.accepted, call.state.shape[2]
    most = columns - call.lag + 1
    check.each(
        (length == 0) | ((accepted >= 1) & (accepted <= most)),
        lambda i: (
            f"{{accepted}}[{i}] = {int(accepted[i])} is out of range: "
            f"the {columns} columns of {{state}} allow 1 to {most}"
        ),
    )
    if call.update:
        check.each(
            length <= most,
            lambda i: (
                f"sequence {i} has {int(length[i])} tokens, but the {columns} columns of {{state}} allow {most}"
            ),
        )
