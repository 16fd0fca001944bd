"""The form that fla uses for prefill."""

from typing import Any

from torch import Tensor

from offroad.base.errors import InputError
from offroad.ops.delta_rule import delta_rule
from offroad.shims._common import refuse
from offroad.shims.fla.ops._chunk_states import run_chunked
from offroad.shims.fla.ops.gated_delta_rule import _options

__all__ = KERNELS = ["chunk_gated_delta_rule", "chunk_gdn"]
OLDER_KEYWORDS = _options.OLDER_KEYWORDS


def chunk_gated_delta_rule(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    use_beta_sigmoid_in_kernel: bool = False,
    allow_neg_eigval: bool = False,
    state_v_first: bool = False,
    cu_seqlens: Tensor | None = None,
    cu_seqlens_cpu: Tensor | None = None,
    chunk_indices: Tensor | None = None,
    cp_context: Any = None,
    return_intermediate_states: bool = False,
    disable_recompute: bool = False,
    use_graph: bool = False,
    max_num_seqs: int | None = None,
    **kwargs: Any,
) -> tuple[Any, ...]:
    """The named arguments that are not read plan a launch. `chunk_size` only spaces the intermediate states."""
    refuse(cp_context=cp_context, gk=kwargs.get("gk"), gv=kwargs.get("gv"))
    if (size := kwargs.get("chunk_size", 64)) not in (16, 32, 64):
        raise InputError(f"chunk_size must be 16, 32 or 64, not {size}")
    A_log, dt_bias = _options.gate_parameters(
        kwargs.get("use_gate_in_kernel", False), kwargs.get("A_log"), kwargs.get("dt_bias")
    )

    def run(*inputs: Tensor, initial_state: Any, output_final_state: bool, cu_seqlens: Any = None) -> Any:
        return delta_rule(
            *inputs, scale=scale, l2norm=use_qk_l2norm_in_kernel, A_log=A_log, dt_bias=dt_bias,
            beta_sigmoid=use_beta_sigmoid_in_kernel,
            beta_scale=_options.beta_scale(allow_neg_eigval, use_beta_sigmoid_in_kernel),
            cu_seqlens=cu_seqlens, state=initial_state, state_v_first=_options.is_v_first(state_v_first, kwargs),
            return_state=output_final_state, _names=_options.NAMES,
        )  # fmt: skip

    return run_chunked(
        run,
        (q, k, v, g, beta),
        initial_state,
        output_final_state,
        cu_seqlens,
        size if return_intermediate_states else None,
    )


chunk_gdn = chunk_gated_delta_rule
