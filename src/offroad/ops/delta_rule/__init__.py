"""The gated delta rule of Qwen3.5 and Qwen3-Next."""

from torch import Tensor

from offroad.ops._dispatch import Op, state_and_out
from offroad.ops.delta_rule import native, portable, validate
from offroad.ops.delta_rule.call import Call, empty_results

__all__ = ["delta_rule"]

_op = Op(
    name="delta_rule",
    call_type=Call,
    outputs=2,
    check_shapes=validate.check_shapes,
    check_values=validate.locate,
    empty_results=empty_results,
    portable=portable.run,
    native=native.kernel,
    writable=("state", "out"),
    written=state_and_out,
)


def delta_rule(
    q: Tensor,
    k: Tensor | None = None,
    v: Tensor | None = None,
    g: Tensor | None = None,
    beta: Tensor | None = None,
    *,
    scale: float | None = None,
    l2norm: bool = False,
    A_log: Tensor | None = None,
    dt_bias: Tensor | None = None,
    softplus_beta: float = 1.0,
    softplus_threshold: float = 20.0,
    beta_sigmoid: bool = False,
    beta_scale: float = 1.0,
    g_key: Tensor | None = None,
    g_value: Tensor | None = None,
    cu_seqlens: Tensor | None = None,
    max_seqlen: int | None = None,
    state: Tensor | None = None,
    state_v_first: bool = False,
    slots: Tensor | None = None,
    first_slot: int = 0,
    accepted: Tensor | None = None,
    update: bool = False,
    return_state: bool = False,
    return_token_states: bool = False,
    out: Tensor | None = None,
    _names: str = "",
) -> tuple[Tensor, Tensor | None]:
    """Run the rule over `q`, `k` and `v` (batch, tokens, heads, dim). Returns (out, states or None).

    For each head and token, with S (K, V): S *= exp(g); S += outer(k, beta * (v - k @ S));
    out = scale * q @ S. docs/ops.md describes every argument.
    """
    fields = (
        q, k, v, g, beta, A_log, dt_bias, g_key, g_value, state, slots, accepted, cu_seqlens, out,
        None if max_seqlen is None else int(max_seqlen), int(first_slot), None if scale is None else float(scale),
        float(beta_scale), float(softplus_beta), float(softplus_threshold), bool(l2norm), bool(beta_sigmoid),
        bool(state_v_first), bool(update), bool(return_state), bool(return_token_states), _names,
    )  # fmt: skip
    call = tuple.__new__(Call, fields)
    fresh, states = _op(call)
    return fresh if out is None else _op.as_result(
        call, out
    ), states if return_state or return_token_states else None
