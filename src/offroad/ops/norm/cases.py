"""Seeded norm calls over shapes, strides and feature mixes, for self-checks and tests."""

from typing import Any

import torch

from offroad.ops._checks import FLOATS
from offroad.ops._selfcheck import Draws
from offroad.ops.norm.call import Call

DTYPES = FLOATS


def sample(seed: int, dtype: torch.dtype | None = None) -> Call:
    draw = Draws(seed)
    dtype = dtype or draw.choice(DTYPES)
    size, groups = draw.choice([1, 5, 16, 24, 128, 1000]), draw.choice([1, 1, 3])
    shape = (*draw.choice([(), (0,), (1,), (7,), (2, 3), (3, 2, 9), (1, 2, 1, 2, 2)]), size * groups)
    fields: dict[str, Any] = {"eps": draw.choice([1e-6, 1e-5, 0.1])}
    fields["group_size"] = size if groups > 1 or draw.chance(0.2) else None
    for name, like in (("weight", shape[-1:]), ("bias", shape[-1:]), ("gate", shape), ("residual", shape)):
        if draw.chance(0.55):
            fields[name] = draw.normal(*like, dtype=draw.choice([dtype, torch.float32]))
    for name in ("dtype", "sum_dtype"):
        fields[name] = draw.choice([None, None, dtype, torch.float32])
    for name in ("centered", "l2", "gate_first", "sigmoid_gate"):
        fields[name] = draw.chance(0.35)
    return Call(draw.normal(*shape, dtype=dtype, scale=draw.choice([1, 1, 30])), **fields)
