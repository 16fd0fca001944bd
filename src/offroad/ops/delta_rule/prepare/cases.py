"""Seeded calls of the preparing step, for self-checks and tests."""

import torch

from offroad.ops._checks import FLOATS
from offroad.ops._selfcheck import Draws
from offroad.ops.delta_rule.prepare.call import Call

DTYPES = FLOATS


def sample(seed: int, dtype: torch.dtype | None = None) -> Call:
    draw = Draws(seed)
    dtype = dtype or draw.choice(DTYPES)
    tokens, key_heads = draw.choice([0, 1, 2, 9, 70]), draw.choice([1, 2, 3])
    heads, dim_k, dim_v = key_heads * draw.choice([1, 2]), draw.choice([1, 16, 21, 128]), draw.choice([5, 32])
    qkv = draw.normal(tokens, 2 * key_heads * dim_k + heads * dim_v, dtype=dtype)
    a, b = (draw.normal(tokens, heads, dtype=dtype, scale=draw.choice([1, 15])) for _ in range(2))
    A_log, dt_bias = draw.normal(heads), draw.normal(heads, dtype=dtype)
    options = draw.choice([1.0, 2.0]), draw.chance(0.7), draw.chance(0.3)
    return Call(qkv, a, b, A_log, dt_bias, key_heads, dim_k, dim_v, *options)
