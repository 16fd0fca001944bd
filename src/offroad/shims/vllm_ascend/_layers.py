"""What vllm-ascend's Qwen3-Next and Qwen3.5 layers call, up to its release 0.18.

Its delta-rule states are (K, V) whatever the version of vLLM, whose own have been (V, K) since 0.16.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from offroad.base.errors import InputError
from offroad.ops.delta_rule import delta_rule
from offroad.ops.delta_rule.gates import log_decay
from offroad.ops.norm import norm
from offroad.ops.rotary import rotary
from offroad.shims import _conv
from offroad.shims._common import refuse
from offroad.shims.vllm.model_executor.layers.mamba.ops import causal_conv1d
from offroad.shims.vllm.third_party.flash_linear_attention.ops import _pooled

_SIGMOID_NAMES = "state=initial_state_source slots=initial_state_indices g=a beta=b"


def chunk_gated_delta_rule(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    cu_seqlens: Tensor | None = None,
    *,
    prebuilt_meta: object = None,
    head_first: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
) -> tuple[Tensor, Tensor | None]:
    """`prebuilt_meta` plans a launch, and cannot change the result."""
    refuse(head_first=bool(head_first))
    return delta_rule(
        q, k, v, g, beta, scale=scale, l2norm=use_qk_l2norm_in_kernel, cu_seqlens=cu_seqlens, state=initial_state,
        return_state=output_final_state, _names="state=initial_state",
    )  # fmt: skip


def fused_recurrent_gated_delta_rule(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor | None = None,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    inplace_final_state: bool = True,
    cu_seqlens: Tensor | None = None,
    ssm_state_indices: Tensor | None = None,
    num_accepted_tokens: Tensor | None = None,
    use_qk_l2norm_in_kernel: bool = False,
) -> tuple[Tensor, Tensor | None]:
    return _pooled.decode(
        q, initial_state, inplace_final_state, cu_seqlens, ssm_state_indices, num_accepted_tokens, v_first=False,
        k=k, v=v, g=g, beta=beta, scale=scale, l2norm=use_qk_l2norm_in_kernel, _names=_pooled.NAMES,
    )  # fmt: skip


def fused_sigmoid_gating_delta_rule_update(
    A_log: Tensor,
    a: Tensor,
    dt_bias: Tensor,
    softplus_beta: float,
    softplus_threshold: float,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    b: Tensor,
    initial_state_source: Tensor,
    initial_state_indices: Tensor,
    scale: float | None = None,
    use_qk_l2norm_in_kernel: bool = False,
    cu_seqlens: Tensor | None = None,
) -> Tensor:
    """Decoding from the raw gates, `a` and `b` (tokens, heads). A sequence's last state goes to its slot."""
    out, _ = _pooled.decode(
        q, initial_state_source, True, cu_seqlens, initial_state_indices, None, v_first=False, k=k, v=v,
        g=a.reshape(v.shape[:3]), beta=b.reshape(v.shape[:3]), A_log=A_log, dt_bias=dt_bias, beta_sigmoid=True,
        softplus_beta=softplus_beta, softplus_threshold=softplus_threshold, scale=scale,
        l2norm=use_qk_l2norm_in_kernel, _names=_SIGMOID_NAMES,
    )  # fmt: skip
    return out


def fused_gdn_gating(
    A_log: Tensor, a: Tensor, b: Tensor, dt_bias: Tensor, beta: float = 1.0, threshold: float = 20.0
) -> tuple[Tensor, Tensor]:
    """Both gates as (1, tokens, heads), in fp32."""
    return log_decay(a, A_log, dt_bias, beta, threshold)[None], b.float().sigmoid()[None]


def fused_qkvzba_split_reshape_cat(
    mixed_qkvz: Tensor, mixed_ba: Tensor, num_heads_qk: int, num_heads_v: int, head_qk: int, head_v: int
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Qwen3-Next's projections lie key head by key head. Returns all q, k and v side by side, then z, b and a."""
    group = num_heads_v // num_heads_qk
    sizes = [head_qk, head_qk, group * head_v, group * head_v]
    q, k, v, z = (part.flatten(1) for part in mixed_qkvz.unflatten(1, (num_heads_qk, -1)).split(sizes, 2))
    b, a = (part.flatten(1) for part in mixed_ba.unflatten(1, (num_heads_qk, 2, group)).unbind(2))
    return torch.cat([q, k, v], 1), z.unflatten(1, (num_heads_v, head_v)), b, a


def npu_causal_conv1d_custom(
    x: Tensor,
    weight: Tensor,
    conv_state: Tensor,
    bias_opt: Tensor | None,
    query_start_loc_opt: Sequence[int],
    cache_indices_opt: Sequence[int],
    initial_state_mode_opt: Sequence[int],
    num_accepted_tokens_opt: Sequence[int],
    activation_mode: int,
    pad_slot_id: int,
    run_mode: int,
) -> Tensor:
    """Prefill x (tokens, dim). The channels are the last axis of the weight and of the states too."""
    refuse(run_mode=bool(run_mode), num_accepted_tokens_opt=bool(num_accepted_tokens_opt))
    edges, slots, has_history = (
        torch.tensor(values, dtype=torch.int32).to(x.device)
        for values in (query_start_loc_opt, cache_indices_opt, initial_state_mode_opt)
    )
    return _conv.pooled_prefill(
        x.T, weight.T, bias_opt, conv_state.mT, edges, slots, has_history, bool(activation_mode), pad_slot_id, None
    ).T  # fmt: skip


def triton_split_qkv_rmsnorm_mrope(
    qkv: Tensor,
    q_weight: Tensor,
    k_weight: Tensor,
    cos_sin: Tensor,
    num_q_heads: int,
    num_kv_heads: int,
    head_size: int,
    eps: float,
    mrope_section: Sequence[int],
    is_interleaved: bool,
    rope_dim: int | None = None,
    q_bias: Tensor | None = None,
    k_bias: Tensor | None = None,
    has_gate: bool = False,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """What Qwen3.5's full attention does to its projection. Returns q, k, v and the gate, each (tokens, dim)."""
    if cos_sin.shape != (wanted := (3, len(qkv), rope_dim or head_size)):
        raise InputError(f"cos_sin must have shape {wanted}, not {tuple(cos_sin.shape)}")
    sizes = [num_q_heads * head_size * (1 + has_gate), *[num_kv_heads * head_size] * 2]
    gated, k, v = qkv.split(sizes, 1)
    q, gate = gated.unflatten(1, (num_q_heads, -1)).split([head_size, head_size * has_gate], 2)

    # Each frequency follows one of the three positions: time, height or width.
    pair = torch.arange(cos_sin.shape[2] // 2, device=qkv.device)
    time, height, width = mrope_section
    if is_interleaved:
        is_height, is_width = (pair % 3 == 1) & (pair < 3 * height), (pair % 3 == 2) & (pair < 3 * width)
    else:
        is_height, is_width = pair >= time, pair >= time + height
    cos, sin = (torch.where(is_width, w, torch.where(is_height, h, t)) for t, h, w in cos_sin.chunk(2, 2))

    def placed(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        normed, _ = norm(x, weight, bias, eps=eps, dtype=torch.float32)
        return rotary(normed[None], cos.float(), sin.float())[0].flatten(1).to(qkv.dtype)

    k = k.unflatten(1, (num_kv_heads, head_size))
    return placed(q, q_weight, q_bias), placed(k, k_weight, k_bias), v.contiguous(), gate.flatten(1)


# By the name that a layer's module has for it.
FUNCTIONS = {
    "causal_conv1d_fn": causal_conv1d.causal_conv1d_fn,
    "causal_conv1d_update": causal_conv1d.causal_conv1d_update,
    "chunk_gated_delta_rule": chunk_gated_delta_rule,
    "fused_recurrent_gated_delta_rule": fused_recurrent_gated_delta_rule,
    "fused_sigmoid_gating_delta_rule_update": fused_sigmoid_gating_delta_rule_update,
    "fused_gdn_gating": fused_gdn_gating,
    "fused_gdn_gating_patch": fused_gdn_gating,
    "fused_qkvzba_split_reshape_cat": fused_qkvzba_split_reshape_cat,
}
