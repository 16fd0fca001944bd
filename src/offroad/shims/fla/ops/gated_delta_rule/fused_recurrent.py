"""The form that fla uses for decoding."""

from typing import Any

from torch import Tensor

from offroad.ops.delta_rule import delta_rule
from offroad.shims.fla.ops.gated_delta_rule import _options

__all__ = KERNELS = ["fused_recurrent_gated_delta_rule", "fused_recurrent_gdn"]
OLDER_KEYWORDS = _options.OLDER_KEYWORDS


def fused_recurrent_gated_delta_rule(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor | None = None,
    gk: Tensor | None = None,
    gv: Tensor | None = None,
    beta: Tensor | None = None,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    use_gate_in_kernel: bool = False,
    A_log: Tensor | None = None,
    dt_bias: Tensor | None = None,
    use_beta_sigmoid_in_kernel: bool = False,
    allow_neg_eigval: bool = False,
    state_v_first: bool = False,
    cu_seqlens: Tensor | None = None,
    **kwargs: Any,
) -> tuple[Tensor, Tensor | None]:
    A_log, dt_bias = _options.gate_parameters(use_gate_in_kernel, A_log, dt_bias)
    return delta_rule(
        q, k, v, g, beta, scale=scale, l2norm=use_qk_l2norm_in_kernel, A_log=A_log, dt_bias=dt_bias,
        beta_sigmoid=use_beta_sigmoid_in_kernel,
        beta_scale=_options.beta_scale(allow_neg_eigval, use_beta_sigmoid_in_kernel), g_key=gk, g_value=gv,
        cu_seqlens=cu_seqlens, state=initial_state, state_v_first=_options.is_v_first(state_v_first, kwargs),
        return_state=output_final_state, _names=_options.NAMES,
    )  # fmt: skip


fused_recurrent_gdn = fused_recurrent_gated_delta_rule
