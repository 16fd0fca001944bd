"""The Mamba layer. Tokens stay in rows throughout, which suits the projections and the scan alike."""

import math
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from offroad.ops.ssm import ssm
from offroad.shims._common import overwrite
from offroad.shims._conv import check_rank
from offroad.shims._mamba import selective_scan
from offroad.shims.causal_conv1d import causal_conv1d_fn, causal_conv1d_update
from offroad.shims.mamba_ssm.modules import _mixer, block
from offroad.shims.mamba_ssm.ops.selective_scan_interface import mamba_inner_fn, selective_scan_fn
from offroad.shims.mamba_ssm.ops.triton.layer_norm import RMSNorm, layer_norm_fn, rms_norm_fn
from offroad.shims.mamba_ssm.ops.triton.selective_state_update import selective_state_update

# Subclasses that rewrite `forward` take the functions from here too.
__all__ = [
    "Block",
    "Mamba",
    "RMSNorm",
    "causal_conv1d_fn",
    "causal_conv1d_update",
    "layer_norm_fn",
    "mamba_inner_fn",
    "rms_norm_fn",
    "selective_scan_fn",
    "selective_state_update",
]


class Mamba(_mixer.Mixer):
    def __init__(
        self,
        d_model: int,
        d_state: int = 16,
        d_conv: int = 4,
        expand: float = 2,
        dt_rank: int | str = "auto",
        dt_min: float = 0.001,
        dt_max: float = 0.1,
        dt_init: str = "random",
        dt_scale: float = 1.0,
        dt_init_floor: float = 1e-4,
        conv_bias: bool = True,
        bias: bool = False,
        use_fast_path: bool = True,
        layer_idx: int | None = None,
        device: Any = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        if dt_init not in ("random", "constant"):
            raise NotImplementedError(f"dt_init must be 'random' or 'constant', not {dt_init!r}")
        super().__init__()
        where: dict[str, Any] = {"device": device, "dtype": dtype}
        self.d_model, self.d_state, self.d_conv, self.expand = d_model, d_state, d_conv, expand
        self.d_inner = dim = int(expand * d_model)
        self.dt_rank = math.ceil(d_model / 16) if dt_rank == "auto" else int(dt_rank)
        self.use_fast_path, self.layer_idx, self.activation = use_fast_path, layer_idx, "silu"

        # In upstream's order, so that a seed gives the same weights.
        self.in_proj = nn.Linear(d_model, 2 * dim, bias, **where)
        self.conv1d = _mixer.depthwise(dim, d_conv, conv_bias, **where)
        self.act = nn.SiLU()
        self.x_proj = nn.Linear(dim, self.dt_rank + 2 * d_state, False, **where)
        self.dt_proj = nn.Linear(self.dt_rank, dim, **where)
        bound = dt_scale * self.dt_rank**-0.5
        with torch.no_grad():
            if dt_init == "random":
                self.dt_proj.weight.uniform_(-bound, bound)
            else:
                self.dt_proj.weight.fill_(bound)
            self.dt_proj.bias.copy_(_mixer.draw_dt_bias(dim, dt_min, dt_max, dt_init_floor, **where))
        vars(self.dt_proj.bias)["_no_reinit"] = True
        rates = torch.arange(1, d_state + 1, dtype=torch.float32, device=device)
        self.A_log = _mixer.undecayed(rates.log().repeat(dim, 1))
        self.D = _mixer.undecayed(torch.ones(dim, device=device))
        self.out_proj = nn.Linear(dim, d_model, bias, **where)

    def forward(self, hidden_states: Tensor, inference_params: Any = None) -> Tensor:
        check_rank("hidden_states", hidden_states, 3, "batch, tokens, dim")
        states = None
        if inference_params is not None:
            states = self._get_states_from_cache(inference_params, hidden_states.shape[0])
            if inference_params.seqlen_offset > 0:
                return self.step(hidden_states, *states)[0]
        raw, z = self.in_proj(hidden_states).mT.chunk(2, 1)
        x = self._convolve(raw)
        dt, B, C = (part.mT for part in self._select(x.mT))
        A, bias = -self.A_log.float().exp(), self.dt_proj.bias
        y, last = selective_scan(x, dt, A, B, C, self.D, z, bias, True, return_state=states is not None)
        if states is not None and last is not None:
            overwrite(states[0], _mixer.last_columns(raw, self.d_conv))
            overwrite(states[1], last)
        return self.out_proj(y.mT)

    def step(
        self, hidden_states: Tensor, conv_state: Tensor, ssm_state: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        x, z = self.in_proj(_mixer.only_token(hidden_states)).chunk(2, 1)
        x = self._convolve(x, state=conv_state)
        dt, B, C = self._select(x)
        y, _, _ = ssm(
            x, dt, -self.A_log.float().exp(), B, C, D=self.D, z=z, dt_bias=self.dt_proj.bias, softplus=True,
            state=ssm_state, update=True, _names="state=ssm_state",
        )  # fmt: skip
        return self.out_proj(y)[:, None], conv_state, ssm_state

    def _select(self, x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Each token's dt, before its bias; B; and C."""
        dt, B, C = self.x_proj(x).split_with_sizes([self.dt_rank, self.d_state, self.d_state], -1)
        return F.linear(dt, self.dt_proj.weight), B, C

    def allocate_inference_cache(
        self, batch_size: int, max_seqlen: int, dtype: torch.dtype | None = None, **kwargs: Any
    ) -> tuple[Tensor, Tensor]:
        return (
            self._zero_states(batch_size, self.d_inner, self.d_conv, dtype=dtype),
            self._zero_states(batch_size, self.d_inner, self.d_state, dtype=dtype),
        )


class Block(block.Block):
    """1.x has its block here, with no MLP."""

    def __init__(
        self,
        dim: int,
        mixer_cls: Callable[[int], nn.Module],
        norm_cls: Callable[[int], nn.Module] = nn.LayerNorm,
        fused_add_norm: bool = False,
        residual_in_fp32: bool = False,
    ) -> None:
        super().__init__(dim, mixer_cls, nn.Identity, norm_cls, fused_add_norm, residual_in_fp32)
