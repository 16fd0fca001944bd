"""The layers of kernels-community/mamba-ssm, which `kernelize` puts in place of transformers' functions.

It requires their parameters to be those of the functions. Models pass stray keywords of their own.
"""

import math
from typing import Any

from torch import Tensor, nn

from offroad.shims._common import refuse
from offroad.shims.causal_conv1d import causal_conv1d_interface as conv
from offroad.shims.mamba_ssm.ops import selective_scan_interface as scan
from offroad.shims.mamba_ssm.ops.triton import ssd_combined
from offroad.shims.mamba_ssm.ops.triton.selective_state_update import selective_state_update as step

Limits = tuple[float, float]


class causal_conv1d_fn(nn.Module):
    def forward(
        self, hidden_states: Tensor, weight: Tensor, bias: Tensor | None = None, activation: str | None = None,
        dilation: int = 1, **kwargs: Any,
    ) -> Tensor:  # fmt: skip
        refuse(dilation=dilation != 1)
        return conv.causal_conv1d_fn(
            hidden_states, weight, bias, kwargs.get("seq_idx"), activation=activation
        )


class causal_conv1d_update(nn.Module):
    def forward(
        self, hidden_states: Tensor, conv_state: Tensor, weight: Tensor, bias: Tensor | None = None,
        activation: str | None = None,
    ) -> Tensor:  # fmt: skip
        return conv.causal_conv1d_update(hidden_states, conv_state, weight, bias, activation)


class selective_scan_fn(nn.Module):
    def forward(
        self, hidden_states: Tensor, dt: Tensor, A: Tensor, B: Tensor, C: Tensor, D: Tensor | None = None,
        z: Tensor | None = None, delta_bias: Tensor | None = None, delta_softplus: bool = False,
        return_last_state: bool = False, use_mambapy: bool = False, use_associative_scan: bool = False,
        **kwargs: Any,
    ) -> Any:  # fmt: skip
        refuse(seq_idx=kwargs.get("seq_idx"))
        return scan.selective_scan_fn(
            hidden_states, dt, A, B, C, D, z, delta_bias, delta_softplus, return_last_state
        )


class selective_state_update(nn.Module):
    def forward(
        self, state: Tensor, hidden_states: Tensor, dt: Tensor, A: Tensor, B: Tensor, C: Tensor,
        D: Tensor | None = None, dt_bias: Tensor | None = None, dt_softplus: bool = False, z: Tensor | None = None,
        **kwargs: Any,
    ) -> Tensor:  # fmt: skip
        return step(state, hidden_states, dt, A, B, C, D, z=z, dt_bias=dt_bias, dt_softplus=dt_softplus)


class mamba_inner_fn(nn.Module):
    def forward(
        self, xz: Tensor, conv1d_weight: Tensor, conv1d_bias: Tensor | None, x_proj_weight: Tensor,
        delta_proj_weight: Tensor, out_proj_weight: Tensor, out_proj_bias: Tensor | None, A: Tensor,
        B: Tensor | None = None, C: Tensor | None = None, D: Tensor | None = None, delta_bias: Tensor | None = None,
        delta_softplus: bool = True, b_rms_weight: Tensor | None = None, c_rms_weight: Tensor | None = None,
        dt_rms_weight: Tensor | None = None, b_c_dt_rms_eps: float = 1e-6, **kwargs: Any,
    ) -> Tensor:  # fmt: skip
        refuse(seq_idx=kwargs.get("seq_idx"))
        return scan.mamba_inner_fn(
            xz, conv1d_weight, conv1d_bias, x_proj_weight, delta_proj_weight, out_proj_weight, out_proj_bias, A, B, C,
            D, delta_bias, delta_softplus=delta_softplus, b_rms_weight=b_rms_weight, c_rms_weight=c_rms_weight,
            dt_rms_weight=dt_rms_weight, b_c_dt_rms_eps=b_c_dt_rms_eps,
        )  # fmt: skip


class mamba_chunk_scan_combined(nn.Module):
    def forward(
        self, hidden_states: Tensor, dt: Tensor, A: Tensor, B: Tensor, C: Tensor, chunk_size: int,
        D: Tensor | None = None, dt_bias: Tensor | None = None, initial_states: Tensor | None = None,
        dt_softplus: bool = False, dt_limit: Limits = (0.0, math.inf), return_final_states: bool = False,
        **kwargs: Any,
    ) -> Any:  # fmt: skip
        return ssd_combined.mamba_chunk_scan_combined(
            hidden_states, dt, A, B, C, chunk_size, D=D, z=kwargs.get("z"), dt_bias=dt_bias,
            initial_states=initial_states, seq_idx=kwargs.get("seq_idx"), dt_softplus=dt_softplus, dt_limit=dt_limit,
            return_final_states=return_final_states,
        )  # fmt: skip


class mamba_split_conv1d_scan_combined(nn.Module):
    def forward(
        self, zxbcdt: Tensor, conv1d_weight: Tensor, conv1d_bias: Tensor | None, dt_bias: Tensor, A: Tensor,
        D: Tensor, chunk_size: int, initial_states: Tensor | None = None, dt_limit: Limits = (0.0, math.inf),
        return_final_states: bool = False, activation: str = "silu", rmsnorm_weight: Tensor | None = None,
        rmsnorm_eps: float = 1e-6, outproj_weight: Tensor | None = None, outproj_bias: Tensor | None = None,
        headdim: int | None = None, ngroups: int = 1, norm_before_gate: bool = True, **kwargs: Any,
    ) -> Any:  # fmt: skip
        return ssd_combined.mamba_split_conv1d_scan_combined(
            zxbcdt, conv1d_weight, conv1d_bias, dt_bias, A, D, chunk_size, initial_states=initial_states,
            seq_idx=kwargs.get("seq_idx"), dt_limit=dt_limit, return_final_states=return_final_states,
            activation=activation, rmsnorm_weight=rmsnorm_weight, rmsnorm_eps=rmsnorm_eps,
            outproj_weight=outproj_weight, outproj_bias=outproj_bias, headdim=headdim, ngroups=ngroups,
            norm_before_gate=norm_before_gate,
        )  # fmt: skip
