"""Mamba's `*_ref` functions, in plain torch. Programs check the kernels against them, so they use none of ours."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from offroad.shims._conv_reference import causal_conv1d_ref
from offroad.shims._mamba import Mamba2Layout, as_complex, concat_mlp
from offroad.shims._plain_norms import gated_rms_norm_ref


def _steps(delta: Tensor, bias: Tensor | None, softplus: bool) -> Tensor:
    delta = delta.float() if bias is None else delta.float() + bias
    return F.softplus(delta) if softplus else delta


def _for_each_channel(matrix: Tensor, u: Tensor) -> Tensor:
    """B or C as (batch, dim, N, tokens)."""
    if matrix.dim() == 2:
        return matrix[None, :, :, None].expand(len(u), -1, -1, u.shape[2])
    grouped = matrix if matrix.dim() == 4 else matrix[:, None]
    return grouped.repeat_interleave(u.shape[1] // grouped.shape[1], 1)


def selective_scan_ref(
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
    B, C = (as_complex(matrix) if A.is_complex() else matrix.float() for matrix in (B, C))
    x, steps = u.float(), _steps(delta, None if delta_bias is None else delta_bias[:, None], delta_softplus)
    B, C = _for_each_channel(B, u), _for_each_channel(C, u)
    state, columns = x.new_zeros(*u.shape[:2], A.shape[1]), [x[..., :0]]
    for token in range(u.shape[2]):
        step = steps[..., token, None]
        state = (step * A).exp() * state + step * x[..., token, None] * B[..., token]
        columns.append((state * C[..., token]).sum(-1, keepdim=True))
    y = torch.cat(columns, -1)
    y = (2 * y.real if y.is_complex() else y) + (0 if D is None else x * D[:, None])
    y = (y if z is None else y * F.silu(z.float())).to(u.dtype)
    return (y, state) if return_last_state else y


def mamba_inner_ref(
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
    def normalised(rows: Tensor, weight: Tensor | None) -> Tensor:
        return rows if weight is None else F.rms_norm(rows.mT, weight.shape, weight, b_c_dt_rms_eps).mT

    x, z = xz.chunk(2, 1)
    padded = F.pad(x.float(), (conv1d_weight.shape[-1] - 1, 0))
    bias = None if conv1d_bias is None else conv1d_bias.float()
    x = F.silu(F.conv1d(padded, conv1d_weight.float(), bias, groups=x.shape[1])).to(x.dtype)
    projected, rank = x_proj_weight @ x, delta_proj_weight.shape[1]
    size = A.shape[-1] * (2 if A.is_complex() else 1)

    def in_pairs(rows: Tensor) -> Tensor:
        return rows.unflatten(1, (-1, 2)).mT.flatten(2) if A.is_complex() else rows

    if B is None:
        B = in_pairs(projected[:, rank : rank + size] + (0 if B_proj_bias is None else B_proj_bias[:, None]))
    if C is None:
        C = in_pairs(projected[:, -size:] + (0 if C_proj_bias is None else C_proj_bias[:, None]))
    delta = normalised(delta_proj_weight @ projected[:, :rank], dt_rms_weight)
    B, C = normalised(B, b_rms_weight), normalised(C, c_rms_weight)
    y = selective_scan_ref(x, delta, A, B, C, D, z, delta_bias, delta_softplus)
    return F.linear(y.mT, out_proj_weight, out_proj_bias)


def selective_state_update_ref(
    state: Tensor,
    x: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    D: Tensor | None = None,
    z: Tensor | None = None,
    dt_bias: Tensor | None = None,
    dt_softplus: bool = False,
    state_batch_indices: Tensor | None = None,
) -> Tensor:
    def for_each_head(matrix: Tensor) -> Tensor:
        if x.dim() == 2:
            return matrix[:, None]
        grouped = matrix if matrix.dim() == 3 else matrix[:, None]
        return grouped.repeat_interleave(x.shape[1] // grouped.shape[1], 1)[:, :, None]

    slots = (
        torch.arange(len(x), device=x.device) if state_batch_indices is None else state_batch_indices.long()
    )
    step, is_live = _steps(dt, dt_bias, dt_softplus)[..., None], slots >= 0
    new = (step * A).exp() * state[slots].float() + step * x[..., None] * for_each_head(B)
    state[slots[is_live]] = new[is_live].to(state.dtype)
    y = (new * for_each_head(C)).sum(-1) + (0 if D is None else x * D)
    y[~is_live] = 0
    return (y if z is None else y * F.silu(z.float())).to(x.dtype)


def segsum(x: Tensor) -> Tensor:
    """At [..., i, j], the sum of x[..., j + 1 : i + 1], and minus infinity above the diagonal."""
    place = torch.arange(x.shape[-1], device=x.device)
    sums = torch.where(place[:, None] > place, x[..., None], 0).cumsum(-2)
    return torch.where(place[:, None] >= place, sums, -math.inf)


def ssd_selective_scan(
    x: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    D: Tensor | None = None,
    z: Tensor | None = None,
    dt_bias: Tensor | None = None,
    dt_softplus: bool = False,
    dt_limit: tuple[float, float] = (0.0, math.inf),
) -> Tensor:
    """Mamba-2's scan as Mamba's. As upstream, it leaves a negative dt alone under the default limit."""
    heads, dim = x.shape[2:]

    def by_channel(values: Tensor) -> Tensor:
        return values.reshape(heads, -1).expand(heads, dim).flatten()

    steps = (dt if dt.dim() == 4 else dt[..., None]).expand(x.shape).flatten(2)
    steps = _steps(steps, None if dt_bias is None else by_channel(dt_bias), dt_softplus)
    steps = steps if tuple(dt_limit) == (0.0, math.inf) else steps.clamp(*dt_limit)
    A = by_channel(A)[:, None].expand(-1, B.shape[3]) if A.dim() == 1 else A
    y = selective_scan_ref(
        x.flatten(2).mT, steps.mT, A.float(), B.movedim(1, 3), C.movedim(1, 3),
        None if D is None else by_channel(D), None if z is None else z.flatten(2).mT,
    )  # fmt: skip
    return y.mT.unflatten(2, (heads, dim))


def ssd_chunk_scan_combined_ref(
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
    return ssd_selective_scan(x, dt, A, B, C, D, z, dt_bias, dt_softplus)


def mamba_conv1d_scan_ref(
    xBC: Tensor,
    conv1d_weight: Tensor,
    conv1d_bias: Tensor | None,
    dt: Tensor,
    A: Tensor,
    chunk_size: int,
    D: Any = None,
    z: Tensor | None = None,
    dt_bias: Tensor | None = None,
    dt_softplus: bool = False,
    dt_limit: tuple[float, float] = (0.0, math.inf),
    activation: str | None = "silu",
    headdim: int | None = None,
    ngroups: int = 1,
) -> Tensor:
    heads = dt.shape[2]
    layout = Mamba2Layout(
        heads, z.shape[2] // heads if z is not None else headdim or D.shape[1], ngroups, xBC.shape[2]
    )
    x, B, C = layout.scan_inputs(
        causal_conv1d_ref(xBC.mT, conv1d_weight, conv1d_bias, activation=activation).mT
    )
    z = None if z is None else layout.by_head(z)
    return ssd_selective_scan(x, dt, A, B, C, D, z, dt_bias, dt_softplus, dt_limit).flatten(2)


def mamba_split_conv1d_scan_ref(
    zxbcdt: Tensor,
    conv1d_weight: Tensor,
    conv1d_bias: Tensor | None,
    dt_bias: Tensor,
    A: Tensor,
    D: Tensor,
    chunk_size: int,
    dt_limit: tuple[float, float] = (0.0, math.inf),
    activation: str | None = "silu",
    rmsnorm_weight: Tensor | None = None,
    rmsnorm_eps: float = 1e-6,
    outproj_weight: Tensor | None = None,
    outproj_bias: Tensor | None = None,
    headdim: int | None = None,
    ngroups: int = 1,
    norm_before_gate: bool = True,
) -> Tensor:
    """As upstream's, and unlike the kernel, it normalises all the groups together."""
    layout = Mamba2Layout(len(D), headdim or D.shape[1], ngroups, len(conv1d_weight))
    mlp, z, xBC, dt = layout.split(zxbcdt)
    y = mamba_conv1d_scan_ref(
        xBC, conv1d_weight, conv1d_bias, dt, A, chunk_size, D, z if rmsnorm_weight is None else None, dt_bias,
        True, dt_limit, activation, layout.headdim, ngroups,
    )  # fmt: skip
    if rmsnorm_weight is not None:
        y = gated_rms_norm_ref(y, rmsnorm_weight, None, z, rmsnorm_eps, None, norm_before_gate)
    y = concat_mlp(mlp, y)
    return y if outproj_weight is None else F.linear(y, outproj_weight, outproj_bias)
