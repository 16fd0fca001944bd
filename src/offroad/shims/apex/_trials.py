"""How the real package's kernels are tried."""

import torch

from offroad.ops._selfcheck import Draws
from offroad.shims._recipes import CHANNELS, Arguments, Recipe, norm
from offroad.shims._trials import Trials


def _norm(weights: int) -> Recipe:
    def recipe(draw: Draws, dtype: torch.dtype, size: int) -> Arguments:
        return [*norm(1, weights)(draw, dtype, size)[0], (CHANNELS,), 1e-5], {}

    return recipe


_NORMS = {"fused_layer_norm_affine": _norm(2), "fused_rms_norm_affine": _norm(1)}
TRIALS = Trials({"apex.normalization.fused_layer_norm": _NORMS}, kin={"rms": "fused_rms_norm_affine"})
