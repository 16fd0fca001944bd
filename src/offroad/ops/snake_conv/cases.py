"""Seeded snake_conv calls over sizes, dilations and paddings, for self-checks and tests."""

import torch

from offroad.ops._selfcheck import Draws
from offroad.ops.snake_conv.call import Call

DTYPES = (torch.float32,)


def sample(seed: int, dtype: torch.dtype | None = None) -> Call:
    draw = Draws(seed)
    draw.plain = True
    channels, taps, dilation = (
        draw.choice([32, 64, 96]),
        draw.choice([1, 3, 4, 7, 11]),
        draw.choice([1, 3, 5]),
    )
    shape = (draw.choice([1, 2]), draw.choice([1, 2, 9, 37, 130]), channels)
    return Call(
        draw.normal(*shape),
        draw.normal(channels),
        draw.normal(channels),
        draw.normal(channels, channels, taps, scale=0.25 * (channels * taps) ** -0.5),
        draw.normal(channels) if draw.chance(0.7) else None,
        draw.normal(*shape) if draw.chance(0.5) else None,
        dilation,
        draw.randint(0, dilation * (taps - 1)),
    )
