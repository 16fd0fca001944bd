"""The gated delta rule in vectorised torch, for any device. It never loops over sequences."""

import math

import torch
from torch import Tensor

from offroad.ops._indexing import put_where, sequence_of_tokens, spread, take_rows
from offroad.ops.delta_rule import chunks
from offroad.ops.delta_rule.call import Call, unpacked
from offroad.ops.delta_rule.tokens import Tokens
from offroad.ops.delta_rule.validate import Sequences, locate

_MOST_STEPS = 4  # chunks are faster for longer sequences


def run(call: Call) -> tuple[Tensor | None, Tensor | None]:
    sequences = locate(call)
    call, _, v = unpacked(call)
    tokens, longest = Tokens(call), _longest(call, sequences)
    states = _first_states(call, sequences)
    # Rows that belong to no token go to one more, at the end.
    out = v.new_zeros((tokens.count + 1, *v.shape[2:]), dtype=(v if call.out is None else call.out).dtype)

    kept = None
    if call.return_token_states:
        kept = v.new_zeros((tokens.count + 1, *call.state_shape), dtype=call.token_state_dtype)
    if longest > _MOST_STEPS and tokens.can_chunk and kept is None and not call.writes_each_token:
        states = chunks.advance(tokens, sequences, longest, states, out)
    else:
        for t in range(longest):
            states = _step(call, tokens, sequences, t, states, out, kept)

    if call.update and not call.writes_each_token:
        _store(call, sequences.source, states, sequences.length > 0)
    if kept is not None:
        kept = kept[:-1]
    elif call.return_state:
        kept = _as_stored(call, states).clone(memory_format=torch.contiguous_format)
    return _finish(call, sequences, out[:-1].view(v.shape)), kept


def _longest(call: Call, sequences: Sequences) -> int:
    """A bound on the lengths that the host knows."""
    bounds = [call.q.shape[1] if call.batch else 0]
    if call.cu_seqlens is not None and call.q.is_cpu and call.batch:
        bounds.append(int(sequences.length.max()))
    if call.max_seqlen is not None:
        bounds.append(call.max_seqlen)
    if call.writes_each_token and call.slots is not None:
        bounds.append(call.slots.shape[1])
    return min(bounds)


def _as_stored(call: Call, states: Tensor) -> Tensor:
    return states.mT if call.state_v_first else states


def _first_states(call: Call, sequences: Sequences) -> Tensor:
    """fp32 (batch, heads, K, V). It may be a view of the caller's state."""
    if call.state is None:
        states = call.q.new_zeros((call.batch, *call.state_shape), dtype=torch.float32)
    else:
        states = (call.state if call.slots is None else take_rows(call.state, sequences.source)).float()
        if sequences.live is not None and not call.update:  # a skipped row's slot may hold NaN
            states = torch.where(spread(sequences.live, states), states, 0)
    return _as_stored(call, states)


def _store(call: Call, slots: Tensor, states: Tensor, keep: Tensor) -> None:
    assert call.state is not None
    put_where(call.state, (slots,), _as_stored(call, states).to(call.state.dtype), keep)


def _step(
    call: Call, tokens: Tokens, sequences: Sequences, t: int, old: Tensor, out: Tensor, kept: Tensor | None
) -> Tensor:
    """Token t of every sequence. One that has ended gets a token that changes nothing."""
    used = sequences.length > t
    rows = torch.where(used, sequences.start + t, tokens.count)
    q, k, v, g, beta = tokens.take(rows, used, by_value_head=True)
    states = old * tokens.decay(g, rows, used)
    missing = beta * (v - (k[:, :, None] @ states)[:, :, 0])
    states = torch.addcmul(states, k[..., None], missing[:, :, None])
    out[rows] = (q[:, :, None] @ states)[:, :, 0].to(out.dtype)
    if kept is not None:
        kept[rows] = _as_stored(call, states).to(kept.dtype)
    if call.writes_each_token and call.slots is not None:
        slots = call.slots[:, t].long()
        _store(call, slots, states, used & (slots >= call.first_slot))
    return states


def _finish(call: Call, sequences: Sequences, out: Tensor) -> Tensor | None:
    if (valid := sequences.valid) is not None:  # it could not raise; let it not pass for an answer
        if call.cu_seqlens is not None:
            sequence, _, inside = sequence_of_tokens(call.cu_seqlens, out.shape[1])
            valid = (take_rows(valid, sequence) | ~inside)[None]
        out = torch.where(spread(valid, out), out, math.nan)
    if call.out is None:
        return out
    call.out.copy_(out)
    return None
