"""fla's Gated DeltaNet layer."""

from typing import Any

import torch
from torch import Tensor, nn

from offroad.shims.fla.layers._recurrent import RecurrentLayer
from offroad.shims.fla.modules import FusedRMSNormGated, RMSNorm
from offroad.shims.fla.ops.gated_delta_rule import fused_recurrent_gated_delta_rule

__all__ = ["GatedDeltaNet"]


class GatedDeltaNet(RecurrentLayer):
    def __init__(
        self,
        hidden_size: int = 2048,
        expand_v: float = 2,
        head_dim: int = 256,
        num_heads: int = 6,
        num_v_heads: int | None = None,
        mode: str = "chunk",
        use_gate: bool = True,
        use_short_conv: bool = True,
        allow_neg_eigval: bool = False,
        conv_size: int = 4,
        conv_bias: bool = False,
        layer_idx: int | None = None,
        norm_eps: float = 1e-5,
        output_gate_activation: str = "swish",
        **kwargs: Any,
    ) -> None:
        super().__init__(hidden_size, mode, layer_idx, use_short_conv, conv_size, conv_bias)
        self._size_by_head(head_dim, expand_v, num_heads, num_v_heads)
        self.use_gate, self.allow_neg_eigval, heads = use_gate, allow_neg_eigval, self.num_v_heads
        self.q_proj, self.k_proj, self.v_proj, self.a_proj, self.b_proj = self._linears(
            self.key_dim, self.key_dim, self.value_dim, heads, heads
        )
        self._add_decays(torch.empty(heads, dtype=torch.float32).uniform_(0, 16), heads)
        self._add_convolutions()
        if use_gate:
            (self.g_proj,) = self._linears(self.value_dim)
        self.o_norm = (
            FusedRMSNormGated(self.head_v_dim, eps=norm_eps, activation=output_gate_activation)
            if use_gate
            else RMSNorm(self.head_v_dim, eps=norm_eps, dtype=torch.float32)
        )
        self.o_proj = nn.Linear(self.value_dim, hidden_size, bias=False)

    def _mix(
        self, x: Tensor, q: Tensor, k: Tensor, v: Tensor, **options: Any
    ) -> tuple[Tensor, Tensor | None]:
        out, state = fused_recurrent_gated_delta_rule(
            q, k, v, self.a_proj(x), beta=self.b_proj(x), use_qk_l2norm_in_kernel=True, use_gate_in_kernel=True,
            A_log=self.A_log, dt_bias=self.dt_bias, use_beta_sigmoid_in_kernel=True,
            allow_neg_eigval=self.allow_neg_eigval, state_v_first=True, **options,
        )  # fmt: skip
        return self.o_norm(out, self.g_proj(x).view(out.shape)) if self.use_gate else self.o_norm(out), state
