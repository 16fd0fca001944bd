"""Seeded delta rule calls over shapes, strides and feature mixes, for self-checks and tests."""

import math
from itertools import accumulate
from typing import Any

import torch

from offroad.ops._checks import FLOATS, INTEGERS
from offroad.ops._selfcheck import Draws
from offroad.ops.delta_rule.call import Call

DTYPES = FLOATS


def sample(seed: int, dtype: torch.dtype | None = None) -> Call:
    """A valid call. Padding tokens, and slots that it must not read, hold NaN."""
    draw = Draws(seed)
    dtype = dtype or draw.choice([torch.float32, *DTYPES])
    batch, key_heads = draw.choice([1, 2, 3, 4]), draw.choice([1, 2])
    heads = key_heads * draw.choice([1, 1, 2, 3])
    dim_k, dim_v = draw.choice(
        [(1, 3), (7, 20), (16, 16), (32, 48), (24, 8), (16, 144), (64, 64), (128, 128)]
    )
    most = draw.choice([1, 1, 1, 3, 9, 20, 70, 140][: 6 if dim_k > 32 else None])
    fields: dict[str, Any] = {"l2norm": draw.chance(0.6), "state_v_first": draw.chance(0.5)}
    fields["scale"] = draw.choice([None, None, 0.3])

    axes, lengths = (batch, most), [most] * batch
    if draw.chance(0.4):
        lengths = [draw.randint(0, most) for _ in range(batch)]
        edges = list(accumulate([draw.choice([0, 0, 2]), *lengths]))
        fields["cu_seqlens"] = draw.indices(edges, draw.choice(INTEGERS))
        axes = (1, edges[-1] + draw.choice([0, 3]))
    if draw.chance(0.2):
        fields["max_seqlen"] = max(lengths) + draw.choice([0, 2])
    # Keys much longer than 1 make the recurrence diverge.
    size = 1.0 if fields["l2norm"] else 0.5 * dim_k**-0.5
    for name in ("q", "k"):
        fields[name] = draw.normal(*axes, key_heads, dim_k, dtype=dtype, scale=size)
    fields["v"] = draw.normal(*axes, heads, dim_v, dtype=dtype)
    _add_gates(draw, fields, (*axes, heads), dim_k, dim_v)
    if "cu_seqlens" in fields:
        for name in fields.keys() & {"q", "k", "v", "g", "beta", "g_key", "g_value"}:
            fields[name][:, : edges[0]] = fields[name][:, edges[-1] :] = math.nan

    result = draw.choice(["", "return_state", "return_state", "return_token_states" if most < 10 else ""])
    if draw.chance(0.8):
        result = draw.choice([result, "update"])
        shape = (heads, dim_v, dim_k) if fields["state_v_first"] else (heads, dim_k, dim_v)
        _add_state(draw, fields, lengths, shape, draw.choice([dtype, torch.float32, torch.float32]))
        _maybe_pack(draw, fields)
    if draw.chance(0.15):
        fields["out"] = draw.normal(*axes, heads, dim_v, dtype=dtype)
    if result:
        fields[result] = True
    return Call(**fields)


def _add_gates(draw: Draws, fields: dict[str, Any], shape: tuple[int, ...], dim_k: int, dim_v: int) -> None:
    dtype = draw.choice([fields["q"].dtype, torch.float32])
    if draw.chance(0.35):
        fields["g"] = draw.normal(*shape, dtype=dtype, scale=draw.choice([1, 15]))
        fields["A_log"] = draw.normal(shape[-1]).sub_(1)
        if draw.chance(0.8):
            fields["dt_bias"] = draw.normal(shape[-1], dtype=dtype)
        if draw.chance(0.3):
            fields["softplus_beta"], fields["softplus_threshold"] = 2.0, 1.5
    elif draw.chance(0.9):
        fields["g"] = draw.normal(*shape, dtype=dtype, scale=draw.choice([0.02, 0.5, 30])).abs_().neg_()
    if draw.chance(0.9):
        beta = fields["beta"] = draw.normal(*shape, *([dim_v] if draw.chance(0.1) else []), dtype=dtype)
        fields["beta_sigmoid"], fields["beta_scale"] = draw.chance(0.5), draw.choice([1.0, 1.0, 2.0])
        if not fields["beta_sigmoid"]:
            beta.sigmoid_()
    for name, dim in (("g_key", dim_k), ("g_value", dim_v)):
        if draw.chance(0.08):
            fields[name] = draw.normal(*shape, dim, dtype=dtype, scale=0.3).abs_().neg_()


def _add_state(
    draw: Draws, fields: dict[str, Any], lengths: list[int], shape: tuple[int, ...], dtype: torch.dtype
) -> None:
    batch = len(lengths)
    count, read = batch, set(range(batch))
    if draw.chance(0.6):
        # Slot 0 is often live beside a skipped row, which is where a clamped index would land.
        columns = max(lengths) + 1 if max(lengths) < 10 and draw.chance(0.5) else 1
        count, fields["first_slot"] = batch * columns + 1, draw.choice([0, 0, 1])
        free = draw.sample(range(count), count)
        table = [[-1 if draw.chance(0.2) else free.pop() for _ in range(columns)] for _ in lengths]
        fields["slots"] = draw.indices(
            table if columns > 1 else [row[0] for row in table], draw.choice(INTEGERS)
        )
        accepted = [1] * batch
        if draw.chance(0.6):
            accepted = [draw.randint(1, columns) if length else 1 for length in lengths]
            fields["accepted"] = draw.indices(accepted)
        read = {row[n - 1] for row, n in zip(table, accepted, strict=True)} - set(range(fields["first_slot"]))
    state = fields["state"] = draw.normal(count, *shape, dtype=dtype, scale=0.5)
    for slot in set(range(count)) - read:
        state[slot] = math.nan


def _maybe_pack(draw: Draws, fields: dict[str, Any]) -> None:
    gates = [name for name in ("g", "beta") if name in fields]
    if "cu_seqlens" in fields or fields["q"].shape[1] > 1 or any(fields[name].dim() > 3 for name in gates):
        return
    if draw.chance(0.5):
        fields["q"] = draw.relaid(torch.cat([fields.pop(name).flatten(1) for name in ("q", "k", "v")], 1))
        for name in gates:
            fields[name] = fields[name][:, 0]
