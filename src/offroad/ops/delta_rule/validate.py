"""The rules for a delta rule call. csrc/delta_rule/bind.cpp holds the same ones, without the words."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from offroad.ops._checks import FLOATS, INTEGERS, Checks
from offroad.ops.delta_rule.call import Call


def check_shapes(call: Call) -> None:
    check = Checks(call)
    check.tensors()
    for field in ("q", "k", "v", "g", "beta", "A_log", "dt_bias", "g_key", "g_value", "state", "out"):
        check.dtype(field, FLOATS)
    for field in ("slots", "accepted", "cu_seqlens"):
        check.dtype(field, INTEGERS)
    for field, other in (
        ("k", "v"), ("v", "k"), ("A_log", "g"), ("dt_bias", "A_log"), ("beta_sigmoid", "beta"),
        ("accepted", "slots"), ("slots", "state"), ("update", "state"), ("cu_seqlens", "k"),
    ):  # fmt: skip
        check.needs(field, other)
    check.at_most_one("update", "return_state", "return_token_states")
    check.shape("state", ["slots", "heads", *(("V", "K") if call.state_v_first else ("K", "V"))])

    key_heads = _check_packed(check, call) if call.k is None else _check_apart(check, call)
    rows, tokens, heads, dim_v = call.value_shape
    if key_heads <= 0 or heads == 0 or heads % key_heads:
        check.fail(f"{{v}} has {heads} heads, which must be a multiple of the {key_heads} heads of {{k}}")
    check.that(call.dim_k > 0 and dim_v > 0, "{k} and {v} must have a head size above 0")
    for field in ("A_log", "dt_bias"):
        check.shape(field, [heads])
    check.shape("g_key", [rows, tokens, heads, call.dim_k])
    for field in ("g_value", "out"):
        check.shape(field, call.value_shape)
    check.writable("out")

    check.shape("cu_seqlens", ["batch + 1"])
    check.that(
        call.cu_seqlens is None or rows == 1,
        f"with {{cu_seqlens}}, {{q}} must have a batch size of 1, not {rows}",
    )
    check.that(call.batch >= 0, "{cu_seqlens} is empty")
    check.shape("accepted", [call.batch])
    check.shape("slots", [call.batch], [call.batch, "tokens"])
    check.that(call.slots is None or 0 not in call.slots.shape[1:], "{slots} has no columns")
    check.shape("state", [call.batch if call.slots is None else "slots", *call.state_shape])
    if call.update:
        check.writable("state")
    _check_numbers(check, call)


def _check_apart(check: Checks, call: Call) -> int:
    check.shape("q", ["batch", "tokens", "heads", "K"])
    check.shape("k", call.q.shape)
    check.shape("v", [*call.q.shape[:2], "heads", "V"])
    check.shape("g", call.value_shape[:3])
    check.shape("beta", call.value_shape[:3], call.value_shape)
    return call.q.shape[2]


def _check_packed(check: Checks, call: Call) -> int:
    check.that(call.state is not None, "{state} is needed to split {q}, when {k} and {v} are not given")
    check.shape("q", ["batch", "2 * H * K + HV * V"])
    rows, _, heads, dim_v = call.value_shape
    keys = call.q.shape[1] - heads * dim_v
    if call.dim_k == 0 or keys <= 0 or keys % (2 * call.dim_k):
        check.fail(
            f"a row of {{q}} has {call.q.shape[1]} items, which is not 2 * H * K + HV * V "
            f"for the K = {call.dim_k}, HV = {heads} and V = {dim_v} of {{state}}"
        )
    for field in ("g", "beta"):
        check.shape(field, [rows, heads])
    return keys // (2 * call.dim_k)


def _check_numbers(check: Checks, call: Call) -> None:
    for field in ("scale", "beta_scale"):
        check.that(math.isfinite(getattr(call, field) or 0), f"{{{field}}} must be finite")
    for field in ("max_seqlen", "first_slot"):
        check.that((getattr(call, field) or 0) >= 0, f"{{{field}}} is negative")
    check.that(call.softplus_beta > 0, "{softplus_beta} must be above 0")
    check.that(not math.isnan(call.softplus_threshold), "{softplus_threshold} is NaN")


class Sequences(NamedTuple):
    """Tensors of shape (batch,). The masks are None where they would hold for every sequence."""

    start: Tensor  # among all tokens, laid end to end
    length: Tensor  # 0 unless live
    source: Tensor  # the slot that it starts from
    live: Tensor | None  # neither skipped nor out of range
    valid: Tensor | None  # False where a value is out of range, which on the CPU has raised instead


def locate(call: Call) -> Sequences:
    """Check the values of the index tensors, and work out where the tokens are."""
    check = Checks(call)
    number, tokens = torch.arange(call.batch, device=call.q.device), call.value_shape[1]
    if call.cu_seqlens is None:
        start, length = number * tokens, torch.full_like(number, tokens)
    else:
        start, length = check.spans("cu_seqlens", tokens)
    if call.max_seqlen is not None:
        check.each(
            length <= call.max_seqlen,
            lambda i: (
                f"sequence {i} has {int(length[i])} tokens, but {{max_seqlen}} allows {call.max_seqlen}"
            ),
        )
    source, live = (number, None) if call.slots is None else _check_slots(check, call, length)
    if check.valid is not None:
        live = check.valid if live is None else live & check.valid
    return Sequences(start, length if live is None else length * live, source, live, check.valid)


def _check_slots(check: Checks, call: Call, length: Tensor) -> tuple[Tensor, Tensor]:
    assert call.slots is not None and call.state is not None
    slots = call.slots.long() if call.slots.dim() == 2 else call.slots.long()[:, None]
    source, columns, count = slots[:, 0], slots.shape[1], call.state.shape[0]
    if call.accepted is not None:
        accepted = torch.where(length > 0, call.accepted.long(), 1)
        in_range = (accepted >= 1) & (accepted <= columns)
        check.each(
            in_range | (source < call.first_slot),  # a padding row's count may be junk
            lambda i: (
                f"{{accepted}}[{i}] = {int(accepted[i])} is out of range: {{slots}} allows 1 to {columns}"
            ),
        )
        source = slots.gather(1, torch.where(in_range, accepted - 1, 0)[:, None])[:, 0]

    live, highest = source >= call.first_slot, source
    if call.writes_each_token:
        check.each(
            ~live | (length <= columns),
            lambda i: f"sequence {i} has {int(length[i])} tokens, but {{slots}} has {columns} columns",
        )
        used = torch.arange(columns, device=slots.device) < length[:, None]
        highest = torch.maximum(source, torch.where(used, slots, -1).amax(1))
    check.each(
        ~live | (highest < count),
        lambda i: (
            f"{{slots}}[{i}] names slot {int(highest[i])}, which is out of range: {{state}} has {count} slots"
        ),
    )
    return source, live
