"""fla's gated linear attention layer."""

from typing import Any

import torch
from torch import Tensor, nn

from offroad.base.errors import InputError
from offroad.shims.fla.layers._recurrent import RecurrentLayer
from offroad.shims.fla.modules import FusedRMSNormGated, RMSNorm
from offroad.shims.fla.modules.activations.ops import ACT2FN
from offroad.shims.fla.ops.gla import fused_recurrent_gla

__all__ = ["GatedLinearAttention"]


class GatedLinearAttention(RecurrentLayer):
    _silu = (False, False, False)

    def __init__(
        self,
        mode: str = "chunk",
        hidden_size: int = 1024,
        expand_k: float = 0.5,
        expand_v: float = 1.0,
        num_heads: int = 4,
        num_kv_heads: int | None = None,
        feature_map: str | None = None,
        use_short_conv: bool = False,
        conv_size: int = 4,
        conv_bias: bool = False,
        use_output_gate: bool = True,
        gate_fn: str = "swish",
        elementwise_affine: bool = True,
        norm_eps: float = 1e-5,
        gate_logit_normalizer: float = 16,
        gate_low_rank_dim: int = 16,
        clamp_min: float | None = None,
        fuse_norm: bool = True,
        layer_idx: int | None = None,
    ) -> None:
        super().__init__(hidden_size, mode, layer_idx, use_short_conv, conv_size, conv_bias)
        self._size_by_width(expand_k, expand_v, num_heads)
        self.num_kv_heads = shared = num_heads if num_kv_heads is None else num_kv_heads
        if shared <= 0 or num_heads % shared:
            raise InputError(f"num_kv_heads = {shared} does not divide num_heads = {num_heads}")
        self.num_kv_groups, self.use_output_gate = num_heads // shared, use_output_gate
        self.key_dim_per_group, self.value_dim_per_group = shared * self.head_k_dim, shared * self.head_v_dim
        self.gate_logit_normalizer, self.clamp_min = gate_logit_normalizer, clamp_min
        self.feature_map_fn: Any = None if feature_map is None else ACT2FN[feature_map]
        self.q_proj, self.k_proj, self.v_proj = self._linears(
            self.key_dim, self.key_dim_per_group, self.value_dim_per_group
        )
        if use_output_gate:
            (self.g_proj,) = self._linears(self.value_dim)
        self._add_convolutions()
        self.gk_proj = nn.Sequential(
            *self._linears(gate_low_rank_dim), nn.Linear(gate_low_rank_dim, self.key_dim_per_group)
        )
        self.o_proj = nn.Linear(self.value_dim, hidden_size, bias=False)
        self.fuse_norm_and_gate = gate_fn == "swish" and fuse_norm and use_output_gate
        if self.fuse_norm_and_gate:
            self.g_norm_swish_gate = FusedRMSNormGated(self.head_v_dim, elementwise_affine, norm_eps)
        else:
            self.g_norm = RMSNorm(self.head_v_dim, elementwise_affine, eps=norm_eps, dtype=torch.float32)
            self.gate_fn: Any = ACT2FN[gate_fn]

    def _mix(
        self, x: Tensor, q: Tensor, k: Tensor, v: Tensor, **options: Any
    ) -> tuple[Tensor, Tensor | None]:
        decay = nn.functional.logsigmoid(self.gk_proj(x)).view(k.shape) / self.gate_logit_normalizer
        decay = decay if self.clamp_min is None else decay.clamp(min=self.clamp_min)
        if self.feature_map_fn is not None:
            q, k = self.feature_map_fn(q), self.feature_map_fn(k)
        if self.num_kv_groups > 1:
            k, v, decay = (part.repeat_interleave(self.num_kv_groups, 2) for part in (k, v, decay))
        out, state = fused_recurrent_gla(q, k, v, decay, state_v_first=True, **options)
        if not self.use_output_gate:
            return self.g_norm(out), state
        gate = self.g_proj(x).view(out.shape)
        out = (
            self.g_norm_swish_gate(out, gate)
            if self.fuse_norm_and_gate
            else self.g_norm(out) * self.gate_fn(gate)
        )
        return out, state
