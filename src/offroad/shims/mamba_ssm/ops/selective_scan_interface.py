"""Mamba's selective scan, and its whole mixer as one function."""

from typing import Any

import torch.nn.functional as F
from torch import Tensor

from offroad.base.errors import InputError
from offroad.ops.conv1d import conv1d
from offroad.ops.norm import norm
from offroad.shims._common import refuse
from offroad.shims._conv import check_rank
from offroad.shims._mamba import selective_scan
from offroad.shims._mamba_reference import mamba_inner_ref, selective_scan_ref

__all__ = [
    "MambaInnerFn",
    "SelectiveScanFn",
    "mamba_inner_fn",
    "mamba_inner_ref",
    "rms_norm_forward",
    "selective_scan_fn",
    "selective_scan_ref",
]
KERNELS = ["mamba_inner_fn", "selective_scan_fn"]


def selective_scan_fn(
    u: Tensor,
    delta: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    D: Tensor | None = None,
    z: Tensor | None = None,
    delta_bias: Tensor | None = None,
    delta_softplus: bool = False,
    return_last_state: bool = False,
) -> Any:
    """Scan u (batch, dim, tokens). B and C are (batch, N, tokens), (batch, groups, N, tokens) or (dim, N)."""
    results = selective_scan(
        u, delta, A, B, C, D, z, delta_bias, delta_softplus, return_last_state, tokens_last=True
    )
    return results if return_last_state else results[0]


class SelectiveScanFn:
    """Upstream's is an autograd Function. The op has its own gradient."""

    apply = staticmethod(selective_scan_fn)


def rms_norm_forward(
    x: Tensor, weight: Tensor, bias: Tensor | None, eps: float = 1e-6, is_rms_norm: bool = True
) -> Tensor:
    return norm(x, weight, bias, kind="rms" if is_rms_norm else "layer", eps=eps)[0]


def _rms(x: Tensor, weight: Tensor | None, eps: float) -> Tensor:
    return x if weight is None else norm(x, weight, eps=eps)[0]


def mamba_inner_fn(
    xz: Tensor,
    conv1d_weight: Tensor,
    conv1d_bias: Tensor | None,
    x_proj_weight: Tensor,
    delta_proj_weight: Tensor,
    out_proj_weight: Tensor,
    out_proj_bias: Tensor | None,
    A: Tensor,
    B: Tensor | None = None,
    C: Tensor | None = None,
    D: Tensor | None = None,
    delta_bias: Tensor | None = None,
    B_proj_bias: Tensor | None = None,
    C_proj_bias: Tensor | None = None,
    delta_softplus: bool = True,
    checkpoint_lvl: int = 1,
    b_rms_weight: Tensor | None = None,
    c_rms_weight: Tensor | None = None,
    dt_rms_weight: Tensor | None = None,
    b_c_dt_rms_eps: float = 1e-6,
) -> Tensor:
    """From xz (batch, 2 * dim, tokens) to (batch, tokens, out). `checkpoint_lvl` changes no result."""
    check_rank("xz", xz, 3, "batch, 2 * dim, tokens")
    check_rank("conv1d_weight", conv1d_weight, 3, "dim, 1, width")
    x, z = xz.chunk(2, 1)
    x, _ = conv1d(
        x, conv1d_weight.squeeze(1), conv1d_bias, silu=True, _names="weight=conv1d_weight bias=conv1d_bias"
    )
    projected, rank = F.linear(x.mT, x_proj_weight), delta_proj_weight.shape[1]
    size = A.shape[-1] * (2 if A.is_complex() else 1)
    if A.is_complex():
        refuse(b_rms_weight=b_rms_weight, c_rms_weight=c_rms_weight)
    delta = _rms(F.linear(projected[..., :rank], delta_proj_weight), dt_rms_weight, b_c_dt_rms_eps)

    def part(given: Tensor | None, first: int, bias: Tensor | None, weight: Tensor | None) -> Tensor:
        if given is not None and weight is None:
            return given
        if given is not None:
            if given.dim() == 2:
                raise InputError("a B or C that is the same for all tokens cannot have an RMS weight")
            return _rms(given.mT, weight, b_c_dt_rms_eps).mT
        columns = projected[..., first : first + size]
        columns = _rms(columns if bias is None else columns + bias.to(columns.dtype), weight, b_c_dt_rms_eps)
        return columns.unflatten(2, (-1, 2)).transpose(1, 2).flatten(2) if A.is_complex() else columns.mT

    B = part(B, rank, B_proj_bias, b_rms_weight)
    C = part(C, projected.shape[2] - size, C_proj_bias, c_rms_weight)
    y, _ = selective_scan(x, delta.mT, A, B, C, D, z, delta_bias, delta_softplus)
    return F.linear(y.mT, out_proj_weight, out_proj_bias)


class MambaInnerFn:
    apply = staticmethod(mamba_inner_fn)
