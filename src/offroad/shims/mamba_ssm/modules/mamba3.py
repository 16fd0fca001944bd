"""Mamba-3's layer. `chunk_size` tunes upstream's kernels, and upstream reads neither `dropout` nor `n_layer`."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from offroad.base.errors import InputError
from offroad.shims import _mamba3
from offroad.shims._common import overwrite, refuse
from offroad.shims._conv import check_rank
from offroad.shims.mamba_ssm.modules._mixer import cache_rows, draw_dt_bias, only_token, undecayed
from offroad.shims.mamba_ssm.ops.triton.layernorm_gated import RMSNorm

__all__ = ["Mamba3"]


class Mamba3(nn.Module):
    def __init__(
        self,
        d_model: int,
        d_state: int = 128,
        expand: float = 2,
        headdim: int = 64,
        ngroups: int = 1,
        rope_fraction: float = 0.5,
        dt_min: float = 0.001,
        dt_max: float = 0.1,
        dt_init_floor: float = 1e-4,
        A_floor: float = 1e-4,
        is_outproj_norm: bool = False,
        is_mimo: bool = False,
        mimo_rank: int = 4,
        chunk_size: int = 64,
        dropout: float = 0.0,
        layer_idx: int | None = None,
        n_layer: int | None = None,
        device: Any = None,
        dtype: torch.dtype | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__()
        inner, rank, angles = (
            int(expand * d_model),
            mimo_rank if is_mimo else 1,
            int(d_state * rope_fraction) // 2,
        )
        if headdim <= 0 or ngroups <= 0 or inner % (headdim * ngroups):
            raise InputError(f"{inner} channels do not divide into {ngroups} groups of heads of {headdim}")
        if rope_fraction not in (0.5, 1.0) or angles <= 0:
            raise InputError(
                f"rope_fraction must be 0.5 or 1.0, and turn a pair of the {d_state} items of state"
            )
        self.d_model, self.d_state, self.expand, self.headdim = d_model, d_state, expand, headdim
        self.chunk_size, self.layer_idx, self.A_floor = chunk_size, layer_idx, A_floor
        self.is_outproj_norm, self.is_mimo, self.mimo_rank = is_outproj_norm, is_mimo, rank
        self.d_inner, self.nheads, self.num_bc_heads = inner, inner // headdim, ngroups
        self.rotary_dim_divisor, self.split_tensor_size = int(2 / rope_fraction), 2 * angles
        self.num_rope_angles = angles

        where: dict[str, Any] = {"device": device, "dtype": dtype}
        fp32: dict[str, Any] = {"device": device, "dtype": torch.float32}
        self.in_proj = nn.Linear(d_model, sum(self._widths()), bias=False, **where)
        self.dt_bias = undecayed(draw_dt_bias(self.nheads, dt_min, dt_max, dt_init_floor, **fp32))
        self.B_bias, self.C_bias = (
            nn.Parameter(torch.ones(self.nheads, rank, d_state, **fp32)) for _ in "BC"
        )
        self.B_norm, self.C_norm = RMSNorm(d_state, **where), RMSNorm(d_state, **where)
        if is_mimo:
            self.mimo_x, self.mimo_z, self.mimo_o = (
                nn.Parameter(torch.full((self.nheads, rank, headdim), value, device=device))
                for value in (1 / rank, 1.0, 1 / rank)
            )
        self.D = undecayed(torch.ones(self.nheads, device=device))
        if is_outproj_norm:
            self.norm = RMSNorm(inner, group_size=headdim, **where)
        self.out_proj = nn.Linear(inner, d_model, bias=False, **where)

    def _widths(self) -> list[int]:
        """Of z, x, B, C, dt, A, the trapezoid's share and the angles."""
        keys = self.mimo_rank * self.num_bc_heads * self.d_state
        return [self.d_inner, self.d_inner, keys, keys, *[self.nheads] * 3, self.num_rope_angles]

    def _mix(
        self, u: Tensor, start: Sequence[Any], cu_seqlens: Tensor | None = None
    ) -> tuple[Tensor, tuple[Tensor, ...]]:
        z, x, B, C, dt, A, trap, angles = self.in_proj(u).split_with_sizes(self._widths(), -1)
        z, x = (part.unflatten(-1, (self.nheads, self.headdim)) for part in (z, x))
        B, C = (part.unflatten(-1, (self.mimo_rank, self.num_bc_heads, self.d_state)) for part in (B, C))
        dt = F.softplus(dt + self.dt_bias)
        decay = -F.softplus(A.float()).clamp(min=self.A_floor) * dt
        to_x, to_z, to_out = (self.mimo_x, self.mimo_z, self.mimo_o) if self.is_mimo else (None, None, None)
        call = _mamba3.Call(
            self.C_norm(C), self.B_norm(B), x, decay.mT, dt.mT, trap.mT, self.C_bias, self.B_bias,
            angles[:, :, None].expand(-1, -1, self.nheads, -1), self.D, None if self.is_outproj_norm else z,
            start[0], start[1], start[2], start[3], to_x, to_z,
        )  # fmt: skip
        y, states = _mamba3.run(call, cu_seqlens, pairwise=not self.is_mimo)
        if self.is_outproj_norm:
            y = self.norm(y.flatten(-2), _mamba3.by_rank(z, to_z).flatten(-2)).view(y.shape)
        y = y[:, :, 0] if to_out is None else (y * to_out.transpose(0, 1)).sum(2)
        return self.out_proj(y.flatten(2).to(x.dtype)), states

    def forward(
        self,
        u: Tensor,
        seq_idx: Tensor | None = None,
        cu_seqlens: Tensor | None = None,
        inference_params: Any = None,
    ) -> Tensor:
        """`cu_seqlens` keeps packed sequences apart. Upstream takes `seq_idx` and lets them run together."""
        refuse(seq_idx=seq_idx if cu_seqlens is None else None)
        if inference_params is not None and inference_params.seqlen_offset > 0:
            states = self._get_states_from_cache(inference_params, len(u))
            return self.step(only_token(u), *states)[0][:, None]
        check_rank("u", u, 3, "batch, tokens, dim")
        out, final = self._mix(u, [None] * 4, cu_seqlens)
        if inference_params is not None:
            for state, value in zip(
                self._get_states_from_cache(inference_params, len(final[0])), final, strict=True
            ):
                overwrite(state, value)
        return out

    def step(
        self,
        u: Tensor,
        angle_state: Tensor,
        ssm_state: Tensor,
        k_state: Tensor,
        v_state: Tensor,
        **kwargs: Any,
    ) -> tuple[Tensor, ...]:
        """One token, (batch, dim). Returns its result and the four states, which change in place."""
        check_rank("u", u, 2, "batch, dim")
        states = angle_state, ssm_state, k_state, v_state
        out, final = self._mix(u[:, None], states)
        for state, value in zip(states, final, strict=True):
            overwrite(state, value)
        return out[:, 0], *states

    def allocate_inference_cache(
        self,
        batch_size: int,
        max_seqlen: int,
        device: Any = None,
        dtype: torch.dtype | None = None,
        inplace_state: Any = None,
        **kwargs: Any,
    ) -> tuple[Tensor, ...]:
        heads, zeros = self.nheads, self.in_proj.weight.new_zeros
        return (
            zeros((batch_size, heads, self.num_rope_angles), device=device, dtype=torch.float32),
            zeros((batch_size, heads, self.headdim, self.d_state), device=device, dtype=torch.float32),
            zeros((batch_size, self.mimo_rank, heads, self.d_state), device=device, dtype=dtype),
            zeros((batch_size, heads, self.headdim), device=device, dtype=dtype),
        )

    def _get_states_from_cache(
        self, inference_params: Any, batch_size: int, initialize_states: bool = False
    ) -> tuple[Tensor, ...]:
        states = cache_rows(self, inference_params, batch_size)
        return tuple(state.zero_() for state in states) if initialize_states else states
