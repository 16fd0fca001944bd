"""The state space recurrence, a row and a token at a time, in float64."""

import torch
from torch import Tensor

from offroad.ops.ssm.call import Call, as_given, with_all_axes


def run(given: Call) -> tuple[Tensor | None, ...]:
    call = with_all_axes(given)
    batch, tokens, *_ = call.x.shape
    ends = [] if call.ends is None else call.ends.tolist()
    out = call.x.new_zeros(call.x.shape, dtype=torch.float64)
    last, picked = (out.new_zeros(count, *call.state_shape) for count in (batch, len(ends)))
    for b in range(batch):
        slot = b if call.slots is None else int(call.slots[b])
        if slot < 0:
            continue
        h = out.new_zeros(call.state_shape) if call.state is None else call.state[slot].double()
        ids = [0] * (tokens + 1) if call.seq_idx is None else [0, *call.seq_idx[b].tolist()]
        for t in range(tokens + 1):
            for i in (i for i, end in enumerate(ends) if end == t):
                picked[i] = h
            if t < tokens:
                h, out[b, t] = _step(call, h if ids[t + 1] == ids[t] else torch.zeros_like(h), (b, t))
        last[b] = h
        if call.update and call.state is not None:
            call.state[slot] = h
    return as_given(given, out, last, None if call.ends is None else picked)


def _step(call: Call, h: Tensor, token: tuple[int, int]) -> tuple[Tensor, Tensor]:
    """The new (heads, channels, size) state, and the (heads, channels) output."""
    x, dt = call.x[token].double(), call.dt[token].double()
    B, C = (y[token].double().repeat_interleave(len(x) // y.shape[2], 0)[:, None] for y in (call.B, call.C))
    if call.dt_bias is not None:
        dt = dt + call.dt_bias.double()
    if call.softplus:
        dt = torch.logaddexp(dt, torch.zeros_like(dt))
    dt = dt.clamp(call.dt_min, call.dt_max)
    h = (dt[..., None] * call.A.double()).exp() * h + (dt * x)[..., None] * B
    y = (h * C).sum(-1)
    if call.D is not None:
        y = y + call.D.double() * x
    return h, y if call.z is None else y * torch.nn.functional.silu(call.z[token].double())
