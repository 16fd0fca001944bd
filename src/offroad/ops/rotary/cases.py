"""Seeded rotary calls, for self-checks and tests."""

from itertools import accumulate

import torch

from offroad.ops._checks import FLOATS, INTEGERS
from offroad.ops._selfcheck import Draws
from offroad.ops.rotary.call import Call

DTYPES = FLOATS


def sample(seed: int, dtype: torch.dtype | None = None) -> Call:
    draw = Draws(seed)
    dtype = dtype or draw.choice(DTYPES)
    batch, heads, dim = draw.randint(1, 4), draw.randint(1, 3), draw.choice([2, 7, 16, 40])
    angles = draw.normal(30, draw.randint(1, dim // 2), scale=3)
    table_dtype = draw.choice([dtype, torch.float32])
    cu_seqlens, rows = None, [batch, draw.randint(0, 9)]
    if draw.chance(0.5):
        edges = list(accumulate([0, *(draw.randint(0, 9) for _ in range(batch))]))
        cu_seqlens, rows = draw.indices(edges), [edges[-1] + draw.choice([0, 2])]
    offsets = draw.indices([draw.randint(0, 21) for _ in range(batch)], draw.choice(INTEGERS))
    each = draw.chance(0.5)
    return Call(
        draw.normal(*rows, heads, dim, dtype=dtype),
        angles.cos().to(table_dtype),
        angles.sin().to(table_dtype),
        offsets=offsets if each else None,
        offset=0 if each else draw.randint(0, 21),
        cu_seqlens=cu_seqlens,
        interleaved=draw.chance(0.5),
        conjugate=draw.chance(0.3),
    )
