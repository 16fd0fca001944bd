"""Seeded conv1d calls over shapes, strides and ways of keeping state, for self-checks and tests."""

import math
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from offroad.ops._checks import FLOATS, INTEGERS
from offroad.ops._selfcheck import Draws
from offroad.ops.conv1d.call import Call

DTYPES = FLOATS


def sample(seed: int, dtype: torch.dtype | None = None) -> Call:
    """A valid call. Padding tokens, and slots that it must not read, hold NaN."""
    draw = Draws(seed)
    dtype = dtype or draw.choice([torch.float32, *DTYPES])
    batch, width = draw.choice([1, 2, 3, 5]), draw.choice([1, 2, 3, 4, 4, 4, 4, 5, 19])
    dim, most = draw.choice([1, 7, 16, 32, 40, 100, 600]), draw.choice([1, 1, 3, 5, 20, 40, 150])
    if draw.chance(0.3):  # as real models have it, for which the native back end has a kernel of its own
        draw.plain, width, dim = True, draw.choice([3, 4]), draw.choice([64, 192, 1088])
    fields: dict[str, Any] = {"silu": draw.chance(0.7)}
    fields["weight"] = draw.normal(dim, width, dtype=draw.choice([dtype, torch.float32]), scale=0.5)
    if draw.chance(0.7):
        fields["bias"] = draw.normal(dim, dtype=draw.choice([dtype, torch.float32]))

    if draw.chance(0.35):
        lengths = [draw.randint(0, most) for _ in range(batch)]
        edges = list(accumulate([draw.choice([0, 0, 2]), *lengths]))
        fields["cu_seqlens"] = draw.indices(edges, draw.choice(INTEGERS))
        x = draw.normal(edges[-1] + draw.choice([0, 3]), dim, dtype=dtype)
        x[: edges[0]] = x[edges[-1] :] = math.nan
    elif most == 1 and draw.chance(0.5):
        lengths, x = [1] * batch, draw.normal(batch, dim, dtype=dtype)
    else:
        lengths = [draw.choice([0, most, most, most, most, most])] * batch
        x = _either_way(draw, batch, dim, lengths[0], dtype)

    if draw.chance(0.8):
        _add_state(draw, fields, lengths, dim, width - 1, draw.choice([dtype, dtype, torch.float32]))
    if x.dim() == 3 and not fields.get("update") and draw.chance(0.4):
        ids = [[draw.choice([-1, 0, 0, 1, 1, 1, 2]) for _ in range(lengths[0])] for _ in range(batch)]
        fields["seq_idx"] = draw.indices([sorted(row) if draw.chance(0.7) else row for row in ids])
    else:
        fields["return_state"] = draw.chance(0.1 if draw.plain else 0.4)
    if draw.chance(0.2):
        fields["out"] = draw.normal(*x.shape, dtype=dtype)
    return Call(x, **fields)


def _either_way(draw: Draws, rows: int, dim: int, tokens: int, dtype: torch.dtype) -> Tensor:
    if not draw.plain and draw.chance(0.5):
        return draw.normal(rows, dim, tokens, dtype=dtype)
    return draw.normal(rows, tokens, dim, dtype=dtype).mT


def _add_state(
    draw: Draws, fields: dict[str, Any], lengths: list[int], dim: int, lag: int, dtype: torch.dtype
) -> None:
    batch, columns = len(lengths), lag + draw.choice([0, 0, 1, 3, 30])
    fields["update"] = draw.chance(0.6)
    slots, count = list(range(batch)), batch + draw.choice([0, 0, 2])
    if draw.chance(0.6):
        # Slot 0 is often live beside a skipped row, which is where a clamped index would land.
        count, fields["null_slot"] = batch + 1, draw.choice([-1, -1, 0])
        slots = [-1 if draw.chance(0.25) else slot for slot in draw.sample(range(count), batch)]
        fields["slots"] = draw.indices(slots, draw.choice(INTEGERS))
    read = [slot >= 0 and slot != fields.get("null_slot") for slot in slots]

    kind = draw.choice(["first", "shift", "ring", "speculative"])
    if kind == "ring":
        columns = max(columns, 1)
        fields["ring_positions"] = draw.indices([draw.choice([0, 1, 2, 7, 1027]) for _ in slots])
    elif kind == "speculative":
        columns += max(max(lengths) - 1, 0)
        fields["accepted"] = draw.indices(
            [draw.randint(1, columns - lag + 1) if live else 0 for live in read]
        )
    fields["shift"] = kind == "shift"
    if draw.chance(0.3):
        known = [draw.chance(0.5) for _ in slots]
        fields["has_history"] = draw.indices(known, torch.bool)
        read = [live and has for live, has in zip(read, known, strict=True)]

    state = fields["state"] = _either_way(draw, count, dim, columns, dtype)
    for slot in set(range(count)) - {slot for slot, used in zip(slots, read, strict=True) if used}:
        state[slot] = math.nan
