"""fla's DeltaNet layer."""

from typing import Any

import torch
from torch import Tensor, nn

from offroad.base.errors import InputError
from offroad.shims.fla.layers._recurrent import RecurrentLayer
from offroad.shims.fla.modules import FusedRMSNormGated, RMSNorm
from offroad.shims.fla.modules.activations.ops import elu_p1
from offroad.shims.fla.ops.delta_rule import fused_recurrent_delta_rule

__all__ = ["DeltaNet", "elu_p1", "sum_norm"]


def sum_norm(x: Tensor) -> Tensor:
    return nn.functional.normalize(x, 1, -1, 1e-6).to(x.dtype)


class DeltaNet(RecurrentLayer):
    def __init__(
        self,
        mode: str = "chunk",
        d_model: int | None = None,
        hidden_size: int = 1024,
        expand_k: float = 1.0,
        expand_v: float = 1.0,
        num_heads: int = 4,
        use_beta: bool = True,
        use_gate: bool = False,
        use_short_conv: bool = True,
        conv_size: int = 4,
        conv_bias: bool = False,
        allow_neg_eigval: bool = False,
        layer_idx: int | None = None,
        qk_activation: str = "silu",
        qk_norm: str = "l2",
        norm_eps: float = 1e-5,
        **kwargs: Any,
    ) -> None:
        super().__init__(d_model or hidden_size, mode, layer_idx, use_short_conv, conv_size, conv_bias)
        if qk_activation not in ("silu", "relu", "elu", "identity"):
            raise InputError(
                f"qk_activation must be 'silu', 'relu', 'elu' or 'identity', not {qk_activation!r}"
            )
        if qk_norm not in ("l2", "sum"):
            raise InputError(f"qk_norm must be 'l2' or 'sum', not {qk_norm!r}")
        self._size_by_width(expand_k, expand_v, num_heads)
        self.use_beta, self.use_gate, self.allow_neg_eigval = use_beta, use_gate, allow_neg_eigval
        self.qk_activation, self.qk_norm = qk_activation, qk_norm
        self._silu = (qk_activation == "silu", qk_activation == "silu", True)
        self.q_proj, self.k_proj, self.v_proj = self._linears(self.key_dim, self.key_dim, self.value_dim)
        if use_beta:
            (self.b_proj,) = self._linears(num_heads)
        self._add_convolutions(self._silu)
        if use_gate:
            (self.g_proj,) = self._linears(self.value_dim)
        self.o_norm = (
            FusedRMSNormGated(self.head_v_dim, eps=norm_eps)
            if use_gate
            else RMSNorm(self.head_v_dim, eps=norm_eps, dtype=torch.float32)
        )
        self.o_proj = nn.Linear(self.value_dim, self.hidden_size, bias=False)

    def _features(self, x: Tensor) -> Tensor:
        x = x.relu() if self.qk_activation == "relu" else elu_p1(x) if self.qk_activation == "elu" else x
        return sum_norm(x) if self.qk_norm == "sum" else x

    def _mix(
        self, x: Tensor, q: Tensor, k: Tensor, v: Tensor, **options: Any
    ) -> tuple[Tensor, Tensor | None]:
        beta = self.b_proj(x).sigmoid() if self.use_beta else v.new_ones(v.shape[:3])
        out, state = fused_recurrent_delta_rule(
            self._features(q), self._features(k), v, beta * 2 if self.allow_neg_eigval else beta,
            use_qk_l2norm_in_kernel=self.qk_norm == "l2", **options,
        )  # fmt: skip
        return self.o_norm(out, self.g_proj(x).view(out.shape)) if self.use_gate else self.o_norm(out), state
