"""How the real package's kernels are tried."""

import torch

from offroad.ops._selfcheck import Draws
from offroad.shims._recipes import BATCH, CHANNELS, HEADS, TOKENS, Arguments
from offroad.shims._trials import Trials


def _halves(draw: Draws, dtype: torch.dtype, _: int) -> Arguments:
    x1, x2, out1, out2 = (draw.normal(BATCH, TOKENS, HEADS, CHANNELS, dtype=dtype) for _ in range(4))
    angles = draw.normal(TOKENS, 1, CHANNELS)
    return [x1, x2, angles.cos().to(dtype), angles.sin().to(dtype), out1, out2, False], {}


TRIALS = Trials({"rotary_emb": {"apply_rotary": _halves}})
