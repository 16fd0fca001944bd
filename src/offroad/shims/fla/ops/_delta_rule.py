"""The delta rule without a decay."""

from typing import Any

from torch import Tensor

from offroad.shims.fla.ops.gated_delta_rule import _options, fused_recurrent_gated_delta_rule

OLDER_KEYWORDS = (*_options.OLDER_KEYWORDS, "cu_seqlens_cpu")


def fused_recurrent_delta_rule(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    beta: Tensor | None = None,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    cu_seqlens: Tensor | None = None,
    **kwargs: Any,
) -> tuple[Tensor, Tensor | None]:
    return fused_recurrent_gated_delta_rule(
        q, k, v, beta=beta, scale=scale, initial_state=initial_state, output_final_state=output_final_state,
        use_qk_l2norm_in_kernel=use_qk_l2norm_in_kernel, cu_seqlens=cu_seqlens, **kwargs,
    )  # fmt: skip


chunk_delta_rule = fused_recurrent_delta_rule
