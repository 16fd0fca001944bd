"""The gated delta rule, a sequence and a token at a time, in float64."""

import torch
from torch import Tensor

from offroad.ops.delta_rule.call import Call, unpacked


def run(call: Call) -> tuple[Tensor | None, Tensor | None]:
    call, _, v = unpacked(call)
    rows, tokens, *_ = v.shape
    out = v.new_zeros(v.shape, dtype=torch.float64)
    final, each = (
        out.new_zeros(count, *call.state_shape)
        for count in (call.batch, rows * tokens * call.return_token_states)
    )

    def as_stored(state: Tensor) -> Tensor:
        return state.mT if call.state_v_first else state

    for b in range(call.batch):
        row, span = (b, range(tokens)) if call.cu_seqlens is None else (0, range(*call.cu_seqlens[b : b + 2]))
        slots = [b] if call.slots is None else call.slots[b].reshape(-1).tolist()
        accepted = 1 if call.accepted is None or not span else int(call.accepted[b])
        source = slots[accepted - 1] if 1 <= accepted <= len(slots) else -1
        if call.slots is not None and source < call.first_slot:
            continue
        state = as_stored(
            out.new_zeros(call.state_shape) if call.state is None else call.state[source].double()
        )
        for i, t in enumerate(span):
            state, out[row, t] = _step(call, state, (row, t))
            if call.return_token_states:
                each[row * tokens + t] = as_stored(state)
            target = slots[i] if call.writes_each_token else source
            if call.update and call.state is not None and (call.slots is None or target >= call.first_slot):
                call.state[target] = as_stored(state)
        final[b] = as_stored(state)
    if call.out is not None:
        call.out.copy_(out)
    return (
        out if call.out is None else None,
        final if call.return_state else each if call.return_token_states else None,
    )


def _step(call: Call, state: Tensor, token: tuple[int, int]) -> tuple[Tensor, Tensor]:
    """The new (heads, K, V) state, and the (heads, V) output."""
    assert call.k is not None and call.v is not None
    v = call.v[token].double()
    q, k = (x[token].double().repeat_interleave(len(v) // x.shape[2], 0) for x in (call.q, call.k))
    if call.l2norm:
        q, k = (x / (x.square().sum(-1, keepdim=True) + 1e-6).sqrt() for x in (q, k))
    if call.g is not None:
        g = call.g[token].double()
        if call.A_log is not None:
            x = g if call.dt_bias is None else g + call.dt_bias.double()
            sharp = x * call.softplus_beta
            smooth = torch.logaddexp(sharp, torch.zeros_like(x)) / call.softplus_beta
            g = -call.A_log.double().exp() * torch.where(sharp > call.softplus_threshold, x, smooth)
        state = state * g.exp()[:, None, None]
    if call.g_key is not None:
        state = state * call.g_key[token].double().exp()[:, :, None]
    if call.g_value is not None:
        state = state * call.g_value[token].double().exp()[:, None, :]
    beta = v.new_ones(1) if call.beta is None else call.beta[token].double().reshape(len(v), -1)
    beta = (beta.sigmoid() if call.beta_sigmoid else beta) * call.beta_scale
    u = beta * (v - (state * k[:, :, None]).sum(1))
    state = state + k[:, :, None] * u[:, None, :]
    return state, (state * q[:, :, None]).sum(1) * (call.dim_k**-0.5 if call.scale is None else call.scale)
