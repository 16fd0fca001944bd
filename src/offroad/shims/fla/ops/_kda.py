"""Kimi delta attention: the delta rule with a decay for each key channel."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from offroad.base.errors import InputError
from offroad.ops.delta_rule import delta_rule
from offroad.shims._common import refuse
from offroad.shims.fla.ops._chunk_states import run_chunked
from offroad.shims.fla.ops.gated_delta_rule import _options

OLDER_KEYWORDS = (*_options.OLDER_KEYWORDS, "A_log", "dt_bias", "chunk_indices")
_NAMES = (
    "state=initial_state g_key=g slots=ssm_state_indices max_seqlen=ssm_state_indices "
    "accepted=num_accepted_tokens update=inplace_final_state"
)


def fused_kda_gate(
    g: Tensor,
    A_log: Tensor | None = None,
    dt_bias: Tensor | None = None,
    lower_bound: float | None = None,
    output_dtype: torch.dtype = torch.float32,
) -> Tensor:
    """The log decay, from raw g (..., heads, dim)."""
    if not isinstance(dt_bias, Tensor | None):
        raise InputError("fused_kda_gate takes g with a head axis, and no head size as it did in fla 0.4.0")
    g = g.float() if dt_bias is None else g.float() + dt_bias.view(g.shape[-2:])
    rate = 1.0 if A_log is None else A_log.float().view(g.shape[-2], 1).exp()
    decay = (
        -rate * torch.nn.functional.softplus(g) if lower_bound is None else lower_bound * (rate * g).sigmoid()
    )
    return decay.to(output_dtype)


def naive_kda_gate(
    g: Tensor,
    A_log: Tensor | None = None,
    dt_bias: Tensor | None = None,
    output_dtype: torch.dtype = torch.float32,
) -> Tensor:
    """The fused gate is plain torch, so it is its own reference."""
    return fused_kda_gate(g, A_log, dt_bias, None, output_dtype)


def naive_kda_lowerbound_gate(
    g: Tensor,
    A_log: Tensor | None = None,
    dt_bias: Tensor | None = None,
    lower_bound: float = -5.0,
    output_dtype: torch.dtype = torch.float32,
) -> Tensor:
    return fused_kda_gate(g, A_log, dt_bias, lower_bound, output_dtype)


def fused_recurrent_kda_fwd(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    A_log: Tensor | None = None,
    dt_bias: Tensor | None = None,
    initial_state: Tensor | None = None,
    scale: float | None = None,
    output_final_state: bool = False,
    inplace_final_state: bool = True,
    state_v_first: bool = False,
    cu_seqlens: Tensor | None = None,
    ssm_state_indices: Tensor | None = None,
    num_accepted_tokens: Tensor | None = None,
    use_qk_l2norm_in_kernel: bool = False,
    use_gate_in_kernel: bool = False,
    use_beta_sigmoid_in_kernel: bool = False,
    allow_neg_eigval: bool = False,
    lower_bound: float | None = None,
    out: Tensor | None = None,
    **kwargs: Any,
) -> tuple[Tensor, Tensor | None]:
    """For serving: `initial_state` is a pool, in which a table of indices names a slot for each token's state."""
    if ssm_state_indices is not None and not inplace_final_state:
        raise NotImplementedError("offroad takes ssm_state_indices only with inplace_final_state")
    one_token = ssm_state_indices is not None and ssm_state_indices.dim() == 1
    y, state = delta_rule(
        q, k, v, None, beta, g_key=fused_kda_gate(g, A_log, dt_bias, lower_bound) if use_gate_in_kernel else g,
        scale=scale, l2norm=use_qk_l2norm_in_kernel, beta_sigmoid=use_beta_sigmoid_in_kernel,
        beta_scale=_options.beta_scale(allow_neg_eigval, use_beta_sigmoid_in_kernel), cu_seqlens=cu_seqlens,
        max_seqlen=1 if one_token else None, state=initial_state, state_v_first=_options.is_v_first(state_v_first, kwargs),
        slots=ssm_state_indices, accepted=num_accepted_tokens, update=inplace_final_state, out=out,
        return_state=output_final_state and not inplace_final_state, _names=_NAMES,
    )  # fmt: skip
    return y, initial_state if inplace_final_state else state


def fused_recurrent_kda(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    A_log: Tensor | None = None,
    dt_bias: Tensor | None = None,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    use_gate_in_kernel: bool = False,
    use_beta_sigmoid_in_kernel: bool = False,
    allow_neg_eigval: bool = False,
    lower_bound: float | None = None,
    state_v_first: bool = False,
    cu_seqlens: Tensor | None = None,
    **kwargs: Any,
) -> tuple[Tensor, Tensor | None]:
    return fused_recurrent_kda_fwd(
        q, k, v, g, beta, A_log, dt_bias, initial_state, scale, output_final_state, False,
        _options.is_v_first(state_v_first, kwargs), cu_seqlens, None, None, use_qk_l2norm_in_kernel,
        use_gate_in_kernel, use_beta_sigmoid_in_kernel, allow_neg_eigval, lower_bound,
    )  # fmt: skip


def chunk_kda(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    use_gate_in_kernel: bool = False,
    use_beta_sigmoid_in_kernel: bool = False,
    allow_neg_eigval: bool = False,
    safe_gate: bool = False,
    lower_bound: float | None = None,
    disable_recompute: bool = False,
    return_intermediate_states: bool = False,
    state_v_first: bool = False,
    cu_seqlens: Tensor | None = None,
    cu_seqlens_cpu: Tensor | None = None,
    cp_context: Any = None,
    use_graph: bool = False,
    max_num_seqs: int | None = None,
    **kwargs: Any,
) -> tuple[Any, ...]:
    """The named arguments that are not read plan a launch. `chunk_size` only spaces the intermediate states."""
    refuse(cp_context=cp_context)
    if (size := kwargs.pop("chunk_size", 64)) not in (32, 64):
        raise InputError(f"`chunk_size` must be either 32 or 64, not {size}")
    run = partial(
        fused_recurrent_kda, scale=scale, use_qk_l2norm_in_kernel=use_qk_l2norm_in_kernel,
        use_gate_in_kernel=use_gate_in_kernel, use_beta_sigmoid_in_kernel=use_beta_sigmoid_in_kernel,
        allow_neg_eigval=allow_neg_eigval, lower_bound=lower_bound, state_v_first=state_v_first, **kwargs,
    )  # fmt: skip
    return run_chunked(
        run,
        (q, k, v, g, beta),
        initial_state,
        output_final_state,
        cu_seqlens,
        size if return_intermediate_states else None,
    )
