"""fla's grouped, gated norm. Its gate is always SiLU."""

from torch import Tensor

from offroad.shims import _gated_norm
from offroad.shims._gated_norm import LayerNormGated, RMSNormGated
from offroad.shims._plain_norms import gated_rms_norm_ref as rms_norm_ref

__all__ = ["LayerNormFn", "LayerNormGated", "RMSNormGated", "layernorm_fn", "rms_norm_ref", "rmsnorm_fn"]
KERNELS = ["LayerNormFn.apply", "layernorm_fn", "rmsnorm_fn"]


def layernorm_fn(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    z: Tensor | None = None,
    eps: float = 1e-6,
    group_size: int | None = None,
    norm_before_gate: bool = True,
    is_rms_norm: bool = False,
) -> Tensor:
    return _gated_norm.layernorm_fn(x, weight, bias, z, eps, group_size, norm_before_gate, is_rms_norm)


def rmsnorm_fn(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    z: Tensor | None = None,
    eps: float = 1e-6,
    group_size: int | None = None,
    norm_before_gate: bool = True,
) -> Tensor:
    return layernorm_fn(x, weight, bias, z, eps, group_size, norm_before_gate, True)


class LayerNormFn:
    apply = staticmethod(layernorm_fn)
