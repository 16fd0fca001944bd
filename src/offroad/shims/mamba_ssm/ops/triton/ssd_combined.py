"""Mamba-2's scan, and its whole mixer as one function. `chunk_size` tunes upstream's kernel, and changes no result."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from offroad.base.errors import InputError
from offroad.ops._indexing import spread
from offroad.ops.conv1d import conv1d
from offroad.ops.ssm import ssm
from offroad.shims._conv import check_rank, is_silu
from offroad.shims._gated_norm import rmsnorm_fn
from offroad.shims._mamba import Mamba2Layout, concat_mlp
from offroad.shims._mamba_reference import (
    mamba_conv1d_scan_ref,
    mamba_split_conv1d_scan_ref,
    ssd_chunk_scan_combined_ref,
    ssd_selective_scan,
)

__all__ = [
    "MambaChunkScanCombinedFn",
    "MambaSplitConv1dScanCombinedFn",
    "mamba_chunk_scan",
    "mamba_chunk_scan_combined",
    "mamba_conv1d_scan_ref",
    "mamba_split_conv1d_scan_combined",
    "mamba_split_conv1d_scan_ref",
    "ssd_chunk_scan_combined_ref",
    "ssd_selective_scan",
]
KERNELS = ["mamba_chunk_scan", "mamba_chunk_scan_combined", "mamba_split_conv1d_scan_combined"]


def mamba_chunk_scan_combined(
    x: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    chunk_size: int,
    D: Tensor | None = None,
    z: Tensor | None = None,
    dt_bias: Tensor | None = None,
    initial_states: Tensor | None = None,
    seq_idx: Tensor | None = None,
    cu_seqlens: Tensor | None = None,
    dt_softplus: bool = False,
    dt_limit: tuple[float, float] = (0.0, math.inf),
    return_final_states: bool = False,
    return_varlen_states: bool = False,
) -> Any:
    """Scan x (batch, tokens, heads, dim). `seq_idx` keeps sequences apart; `cu_seqlens` only says where they end."""
    check_rank("x", x, 4, "batch, tokens, heads, dim")
    if return_varlen_states:
        check_rank("cu_seqlens", cu_seqlens, 1, "sequences + 1")
    edges = cu_seqlens if return_varlen_states else None
    y, final, each = ssm(
        x, dt, A, B, C, D=D, z=z, dt_bias=dt_bias, softplus=dt_softplus, dt_limit=dt_limit, seq_idx=seq_idx,
        state=initial_states, return_state=return_final_states, ends=None if edges is None else edges[1:],
        _names="state=initial_states ends=cu_seqlens[1:]",
    )  # fmt: skip
    results = (y, final) if return_final_states else (y,)
    if each is None or edges is None:
        return results if return_final_states else y
    empty = (edges[1:] == edges[:-1]) & (edges[1:] > 0)  # such a sequence must not get its neighbour's state
    return *results, torch.where(spread(empty, each), 0, each).to(C.dtype)


def mamba_chunk_scan(
    x: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    chunk_size: int,
    D: Tensor | None = None,
    z: Tensor | None = None,
    dt_bias: Tensor | None = None,
    dt_softplus: bool = False,
) -> Tensor:
    """Unlike the combined form, it does not clamp dt."""
    return mamba_chunk_scan_combined(
        x, dt, A, B, C, chunk_size, D, z, dt_bias, dt_softplus=dt_softplus, dt_limit=(-math.inf, math.inf)
    )


def mamba_split_conv1d_scan_combined(
    zxbcdt: Tensor,
    conv1d_weight: Tensor,
    conv1d_bias: Tensor | None,
    dt_bias: Tensor,
    A: Tensor,
    D: Tensor,
    chunk_size: int,
    initial_states: Tensor | None = None,
    seq_idx: Tensor | None = None,
    dt_limit: tuple[float, float] = (0.0, math.inf),
    return_final_states: bool = False,
    activation: str | None = "silu",
    rmsnorm_weight: Tensor | None = None,
    rmsnorm_eps: float = 1e-6,
    outproj_weight: Tensor | None = None,
    outproj_bias: Tensor | None = None,
    headdim: int | None = None,
    ngroups: int = 1,
    norm_before_gate: bool = True,
) -> Any:
    """Mamba-2 from its input projection, (batch, tokens, z0 + x0 + z + xBC + dt), onwards."""
    check_rank("zxbcdt", zxbcdt, 3, "batch, tokens, dim")
    if D.dim() == 2:
        headdim = D.shape[1]
    elif headdim is None:
        raise InputError("headdim is needed unless D has shape (heads, headdim)")
    if outproj_bias is not None and outproj_weight is None:
        raise InputError("outproj_bias was given without outproj_weight")
    layout = Mamba2Layout(D.shape[0], headdim, ngroups, conv1d_weight.shape[0])
    mlp, z, xBC, dt = layout.split(zxbcdt)
    xBC, _ = conv1d(
        xBC.mT, conv1d_weight, conv1d_bias, silu=is_silu(activation), seq_idx=seq_idx,
        _names="weight=conv1d_weight bias=conv1d_bias",
    )  # fmt: skip
    x, B, C = layout.scan_inputs(xBC.mT)
    y, final, _ = ssm(
        x, dt, A, B, C, D=D, z=layout.by_head(z) if rmsnorm_weight is None else None, dt_bias=dt_bias,
        softplus=True, dt_limit=dt_limit, seq_idx=seq_idx, state=initial_states, return_state=return_final_states,
        _names="state=initial_states",
    )  # fmt: skip
    y = y.flatten(2)
    if rmsnorm_weight is not None:
        y = rmsnorm_fn(y, rmsnorm_weight, None, z, rmsnorm_eps, y.shape[2] // ngroups, norm_before_gate)
    y = concat_mlp(mlp, y)
    if outproj_weight is not None:
        y = F.linear(y, outproj_weight, outproj_bias)
    return (y, final) if return_final_states else y


class MambaChunkScanCombinedFn:
    """Upstream's is an autograd Function. The op has its own gradient."""

    apply = staticmethod(mamba_chunk_scan_combined)


class MambaSplitConv1dScanCombinedFn:
    apply = staticmethod(mamba_split_conv1d_scan_combined)
