"""How the real package's kernels are tried."""

import torch

from offroad.ops._selfcheck import Draws
from offroad.shims._recipes import CHANNELS, TOKENS, Arguments
from offroad.shims._trials import Trials


def _gelu(draw: Draws, dtype: torch.dtype, _: int) -> Arguments:
    shapes = [TOKENS, CHANNELS], [CHANNELS, CHANNELS], [CHANNELS]
    return [*(draw.normal(*shape, dtype=dtype) for shape in shapes), True, False, 0], {}


TRIALS = Trials({"fused_dense_lib": {"linear_act_forward": _gelu}})
