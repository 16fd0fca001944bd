"""Seeded state space calls over shapes, strides and feature mixes, for self-checks and tests."""

import math
from itertools import accumulate
from typing import Any

import torch

from offroad.ops._checks import FLOATS, INTEGERS
from offroad.ops._selfcheck import Draws
from offroad.ops.ssm.call import Call

DTYPES = FLOATS


def sample(seed: int, dtype: torch.dtype | None = None) -> Call:
    """A valid call. Slots that it must not read hold NaN."""
    draw = Draws(seed)
    dtype = dtype or draw.choice([torch.float32, *DTYPES])
    rank, batch = draw.choice([2, 3, 3, 4, 4, 4, 4]), draw.choice([1, 1, 2, 3])
    heads, tokens = draw.choice([1, 2, 3, 6]), draw.choice([0, 1, 1, 2, 7, 16, 19, 19, 37, 37, 140])
    dim, size = draw.choice([(1, 5), (3, 1), (8, 16), (20, 7), (40, 16), (33, 20), (64, 32), (150, 16)])
    draw.plain = draw.chance(0.3)
    outer = (batch, tokens) if rank == 4 else (batch,)
    channels = (dim,) if rank == 2 else (heads, dim)
    one_decay = rank > 2 and draw.chance(0.55)

    def per_head() -> bool:
        return rank > 2 and draw.chance(0.95 if one_decay else 0.2)

    fields: dict[str, Any] = {"x": draw.normal(*outer, *channels, dtype=dtype)}
    groups = [] if rank == 2 else [draw.choice([n for n in (1, 1, 2, 3, 6) if heads % n == 0])]
    for name in ("B", "C"):
        fields[name] = draw.normal(*outer, *groups, size, dtype=dtype, scale=0.5 * size**-0.25)
        groups = [heads] if groups and draw.chance(0.15) else groups
    shape = (heads,) if per_head() else (*channels, size)
    A = draw.normal(*shape, dtype=draw.choice([dtype, torch.float32]), scale=draw.choice([0.1, 1, 30]))
    fields["A"] = A.abs_().add_(0.02).neg_()
    dt = fields["dt"] = draw.normal(*outer, *channels[: 1 if per_head() else 2], dtype=dtype, scale=0.7)
    fields["softplus"] = draw.chance(0.7)
    if draw.chance(0.7):
        fields["dt_bias"] = draw.normal(*channels[: 1 if per_head() else 2], scale=0.5).abs_()
    if draw.chance(0.3):
        fields["dt_min"], fields["dt_max"] = draw.choice([(0.0, math.inf), (0.1, 0.6)])
    elif not fields["softplus"]:
        dt.abs_()  # a negative step makes the state grow without bound
    if draw.chance(0.7):
        fields["D"] = draw.normal(*channels[: draw.choice([1, 2])], dtype=draw.choice([dtype, torch.float32]))
    if draw.chance(0.5):
        fields["z"] = draw.normal(*outer, *channels, dtype=dtype)

    fields["update"] = draw.chance(0.25 if rank == 4 else 0.8)
    fields["return_state"] = not fields["update"] and draw.chance(0.6)
    if fields["update"] or draw.chance(0.5):
        _add_state(draw, fields, (*channels, size), draw.choice([dtype, torch.float32]))
    if rank == 4:
        _add_sequences(draw, fields, batch, tokens)
    return Call(**fields)


def _add_state(draw: Draws, fields: dict[str, Any], shape: tuple[int, ...], dtype: torch.dtype) -> None:
    count = batch = fields["x"].shape[0]
    slots = list(range(batch))
    if draw.chance(0.5):
        # Slot 0 is often live beside a skipped row, which is where a clamped index would land.
        count += 1
        slots = [-1 if draw.chance(0.25) else slot for slot in draw.sample(range(count), batch)]
        fields["slots"] = draw.indices(slots, draw.choice(INTEGERS))
    state = fields["state"] = draw.normal(count, *shape, dtype=dtype, scale=0.5)
    for slot in set(range(count)) - set(slots):
        state[slot] = math.nan


def _add_sequences(draw: Draws, fields: dict[str, Any], batch: int, tokens: int) -> None:
    fields["tokens_last"] = draw.chance(0.3)
    if draw.chance(0.35):
        often = draw.choice([0.03, 0.3])
        ids = [list(accumulate(int(draw.chance(often)) for _ in range(tokens))) for _ in range(batch)]
        fields["seq_idx"] = draw.indices(ids, draw.choice(INTEGERS))
    if batch == 1 and "slots" not in fields and draw.chance(0.5):
        ends = [draw.choice([0, tokens, *[draw.randint(0, tokens)] * 4]) for _ in range(draw.randint(0, 4))]
        fields["ends"] = draw.indices(ends, draw.choice(INTEGERS))
