"""The layer of Kimi Linear."""

from typing import Any

import torch
from torch import Tensor, nn

from offroad.shims.fla.layers._recurrent import RecurrentLayer
from offroad.shims.fla.modules import FusedRMSNormGated
from offroad.shims.fla.ops.kda import fused_recurrent_kda

__all__ = ["KimiDeltaAttention"]


class KimiDeltaAttention(RecurrentLayer):
    def __init__(
        self,
        hidden_size: int = 2048,
        expand_v: float = 1,
        head_dim: int = 128,
        num_heads: int = 16,
        num_v_heads: int | None = None,
        mode: str = "chunk",
        use_short_conv: bool = True,
        allow_neg_eigval: bool = False,
        safe_gate: bool = False,
        lower_bound: float | None = None,
        conv_size: int = 4,
        conv_bias: bool = False,
        layer_idx: int | None = None,
        norm_eps: float = 1e-5,
        **kwargs: Any,
    ) -> None:
        super().__init__(hidden_size, mode, layer_idx, use_short_conv, conv_size, conv_bias)
        self._size_by_head(head_dim, expand_v, num_heads, num_v_heads)
        self.allow_neg_eigval, self.safe_gate, self.lower_bound = allow_neg_eigval, safe_gate, lower_bound
        self.gate_dim, narrow = self.num_v_heads * head_dim, self.head_v_dim
        self.q_proj, self.k_proj, self.v_proj = self._linears(self.key_dim, self.key_dim, self.value_dim)
        self._add_convolutions()
        self.f_proj = nn.Sequential(*self._linears(narrow), nn.Linear(narrow, self.gate_dim, bias=False))
        (self.b_proj,) = self._linears(self.num_v_heads)
        rates = torch.ones(self.num_v_heads, dtype=torch.float32)
        self._add_decays(rates if safe_gate else rates.uniform_(1, 16), self.gate_dim)
        self.g_proj = nn.Sequential(*self._linears(narrow), nn.Linear(narrow, self.value_dim))
        self.o_norm = FusedRMSNormGated(narrow, eps=norm_eps, activation="sigmoid")
        self.o_proj = nn.Linear(self.value_dim, hidden_size, bias=False)

    def _mix(
        self, x: Tensor, q: Tensor, k: Tensor, v: Tensor, **options: Any
    ) -> tuple[Tensor, Tensor | None]:
        out, state = fused_recurrent_kda(
            q, k, v, self.f_proj(x).unflatten(-1, (-1, self.head_k_dim)), self.b_proj(x), self.A_log, self.dt_bias,
            use_qk_l2norm_in_kernel=True, use_gate_in_kernel=True, use_beta_sigmoid_in_kernel=True,
            allow_neg_eigval=self.allow_neg_eigval, lower_bound=self.lower_bound, state_v_first=True, **options,
        )  # fmt: skip
        return self.o_norm(out, self.g_proj(x).view(out.shape)), state
