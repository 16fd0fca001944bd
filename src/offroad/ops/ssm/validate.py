"""The rules for a state space call. csrc/ssm/bind.cpp holds the same ones, without the words."""

from torch import Tensor

from offroad.ops._checks import FLOATS, INTEGERS, Checks
from offroad.ops.ssm.call import Call


def check_shapes(call: Call) -> None:
    check = Checks(call)
    check.tensors()
    for field in ("x", "dt", "A", "B", "C", "D", "z", "dt_bias", "state"):
        check.dtype(field, FLOATS)
    for field in ("slots", "seq_idx", "ends"):
        check.dtype(field, INTEGERS)
    check.shape("x", ["batch", "tokens", "heads", "dim"], ["batch", "heads", "dim"], ["batch", "dim"])
    if call.x.dim() == 2:
        _check_without_heads(check, call)
    else:
        _check_with_heads(check, call)
    check.that(0 not in call.state_shape, "{x} must have channels, and {B} a state size above 0")
    check.shape("z", call.x.shape)

    batch = call.x.shape[0]
    check.shape("state", [batch if call.slots is None else "slots", *call.state_shape])
    check.shape("slots", [batch])
    for field in ("slots", "update"):
        check.needs(field, "state")
    check.at_most_one("update", "return_state")
    if call.update:
        check.writable("state")
    if call.seq_idx is not None or call.ends is not None or call.tokens_last:
        check.shape("x", ["batch", "tokens", "heads", "dim"])
    check.shape("seq_idx", call.x.shape[:2])
    check.shape("ends", ["sequences"])
    check.at_most_one("ends", "slots")
    if call.ends is not None and batch != 1:
        check.fail(f"with {{ends}}, {{x}} must have a batch size of 1, not {batch}")
    check.that(call.dt_min <= call.dt_max, "dt_limit must be (least, most)")


def _check_without_heads(check: Checks, call: Call) -> None:
    batch, dim = call.x.shape
    check.shape("dt", call.x.shape)
    check.shape("B", [batch, "state size"])
    check.shape("C", call.B.shape)
    check.shape("A", call.state_shape)
    for field in ("D", "dt_bias"):
        check.shape(field, [dim])


def _check_with_heads(check: Checks, call: Call) -> None:
    *outer, heads, dim = call.x.shape
    check.shape("dt", [*outer, heads], call.x.shape)
    check.shape("B", [*outer, "groups", "state size"])
    check.shape("C", [*outer, "groups", call.B.shape[-1]])
    for field in ("B", "C"):
        groups = getattr(call, field).shape[-2]
        if groups == 0 or heads % groups:
            check.fail(f"the {groups} groups of {{{field}}} do not divide the {heads} heads of {{x}}")
    check.shape("A", [heads], call.state_shape)
    for field in ("D", "dt_bias"):
        check.shape(field, [heads], [heads, dim])


def check_values(call: Call) -> Tensor | None:
    """Which of the slots, or of the ends, are in range. On the CPU it raises instead, and gives None."""
    check = Checks(call)
    if call.ends is not None:
        check.between("ends", call.ends, call.x.shape[1], "the tokens of {x}")
    if call.slots is not None and call.state is not None:
        slots, count = call.slots, call.state.shape[0]
        check.each(
            slots < count,
            lambda i: f"{{slots}}[{i}] = {int(slots[i])} is out of range: {{state}} has {count} slots",
        )
    return check.valid
