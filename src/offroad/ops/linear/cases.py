"""Seeded linear calls over shapes and weight formats, for self-checks and tests."""

import torch

from offroad.ops._checks import FLOATS
from offroad.ops._selfcheck import Draws
from offroad.ops.linear.call import Call
from offroad.ops.linear.rounding import rounded

DTYPES = FLOATS


def sample(seed: int, dtype: torch.dtype | None = None) -> Call:
    draw = Draws(seed)
    dtype = dtype or draw.choice(DTYPES)
    rows = draw.choice([0, 1, 1, 2, 3, 7, 8, 16, 21, 45, 270])
    outputs, depth = draw.choice([1, 5, 24, 50, 257]), draw.choice([1, 30, 64, 200, 1100, 2112])
    x = draw.normal(rows, depth, dtype=dtype)
    bias = draw.normal(outputs, dtype=draw.choice([dtype, torch.float32])) if draw.chance(0.3) else None
    out_dtype = draw.choice([None, None, torch.float32])
    gate = draw.normal(rows, depth, dtype=dtype) if draw.chance(0.25) else None
    steady = draw.chance(0.3)

    draw.plain = True
    stored = draw.choice([dtype, dtype, torch.float32])
    weight = draw.normal(outputs, depth + draw.choice([0, 5]), dtype=stored, scale=depth**-0.5)[:, :depth]
    if bits := draw.choice([0, 4, 8]):
        grouped = bits == 4 or draw.chance(0.5)
        kept = rounded(weight, 6 if grouped and bits == 8 and seed % 2 else bits, grouped)
        return Call(x, kept._codes, kept._scales, kept._multipliers, bias, gate, out_dtype, steady)
    return Call(x, weight, bias=bias, gate=gate, dtype=out_dtype, steady=steady)
