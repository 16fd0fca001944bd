"""How the real package's kernels are tried."""

import torch

from offroad.ops._selfcheck import Draws
from offroad.shims._recipes import CHANNELS, TOKENS, Arguments
from offroad.shims._trials import Trials


def _smoothed(draw: Draws, dtype: torch.dtype, _: int) -> Arguments:
    return [draw.normal(TOKENS, CHANNELS, dtype=dtype), torch.arange(TOKENS) % CHANNELS, 0.1], {}


TRIALS = Trials({"xentropy_cuda_lib": {"forward": _smoothed}})
