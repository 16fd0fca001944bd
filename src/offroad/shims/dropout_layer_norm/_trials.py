"""How the real package's kernels are tried."""

import torch

from offroad.ops._selfcheck import Draws
from offroad.shims._recipes import Arguments, norm
from offroad.shims._trials import Trials


def _added(draw: Draws, dtype: torch.dtype, size: int) -> Arguments:
    return [*norm(2, 2)(draw, dtype, size)[0], None, None, None, None, 0.0, 1e-5, 1.0, 0, None], {}


TRIALS = Trials({"dropout_layer_norm": {"dropout_add_ln_fwd": _added}})
