"""Causal conv1d, a sequence and a token at a time, in float64."""

import torch
from torch import Tensor

from offroad.ops.conv1d.call import Call


def run(call: Call) -> tuple[Tensor | None, Tensor | None]:
    x, lag = call.x.double(), call.lag
    out = torch.zeros_like(x) if call.out is None else call.out.double().clone()
    final = x.new_zeros(call.batch, x.shape[1], lag)
    for b in range(call.batch):
        slot = b if call.slots is None else int(call.slots[b])
        if call.slots is not None and (slot < 0 or slot == call.null_slot):
            continue
        tokens = _tokens(call, x, b)
        length = tokens.shape[1]
        history = _history(call, b, slot, length)
        joined = torch.cat([history, tokens], 1)
        ids = [0] * length if call.seq_idx is None else call.seq_idx[b].tolist()
        for t in range(length):
            y = x.new_zeros(x.shape[1]) if call.bias is None else call.bias.double()
            for back in range(lag + 1):
                if ids[max(t - back, 0)] == ids[t]:
                    y = y + call.weight[:, lag - back].double() * joined[:, history.shape[1] + t - back]
            if ids[t] >= 0:
                _tokens(call, out, b)[:, t] = y * y.sigmoid() if call.silu else y
            else:
                _tokens(call, out, b)[:, t] = 0
        final[b] = joined[:, joined.shape[1] - lag :]
        if call.update and length > 0:
            _update(call, b, slot, joined, length)
    if call.out is not None:
        call.out.copy_(out)
    return out if call.out is None else None, final if call.return_state else None


def _tokens(call: Call, x: Tensor, b: int) -> Tensor:
    """A view of sequence b, as (dim, tokens)."""
    if call.cu_seqlens is not None:
        return x[int(call.cu_seqlens[b]) : int(call.cu_seqlens[b + 1])].T
    return x[b] if x.dim() == 3 else x[b, :, None]


def _history(call: Call, b: int, slot: int, length: int) -> Tensor:
    if call.state is None:
        return call.x.new_zeros((call.x.shape[1], call.lag), dtype=torch.float64)
    size = call.state.shape[2]
    columns = list(range(size if call.shift else call.lag))
    if call.accepted is not None and length > 0:
        columns = [int(call.accepted[b]) - 1 + i for i in columns]
    if call.ring_positions is not None:
        columns = [(int(call.ring_positions[b]) - call.lag + i) % size for i in columns]
    history = call.state[slot][:, columns].double()
    return history if call.has_history is None or call.has_history[b] else torch.zeros_like(history)


def _update(call: Call, b: int, slot: int, joined: Tensor, length: int) -> None:
    assert call.state is not None
    state, held = call.state[slot], joined.shape[1] - length
    if call.ring_positions is not None:
        for t in range(length):
            state[:, (int(call.ring_positions[b]) + t) % state.shape[1]] = joined[:, held + t]
    else:
        kept = joined[:, 1:] if call.accepted is not None else joined[:, length:]
        state[:, : kept.shape[1]] = kept
