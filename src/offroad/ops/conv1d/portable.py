"""Causal conv1d in vectorised torch, for any device: shifted multiply-adds on rows of channels."""

import math

import torch
from torch import Tensor

from offroad.ops._indexing import put_where, sequence_of_tokens, spread, take_rows
from offroad.ops._modes import needing_gradients
from offroad.ops.conv1d.call import Call
from offroad.ops.conv1d.validate import Sequences, locate


def run(call: Call) -> tuple[Tensor | None, Tensor | None]:
    sequences = locate(call)
    old = None
    if call.state is not None:
        old = call.state[: call.batch] if call.slots is None else take_rows(call.state, sequences.slot)
    history = _history(call, sequences, old)
    layout = (_Dense if call.cu_seqlens is None else _Packed)(call, sequences, history)

    y = None if call.bias is None else call.bias.float()
    for j, weight in enumerate(call.weight.T.float().contiguous()):
        tap = layout.tap(call.lag - j)
        y = tap * weight if y is None else torch.addcmul(y, tap, weight)
    assert y is not None
    if call.silu:
        y = torch.nn.functional.silu(y)
    if call.seq_idx is not None:
        y = torch.where(call.seq_idx[..., None] < 0, 0, y)

    final = None
    if call.return_state:
        final = layout.rows(sequences.length[:, None] + torch.arange(-call.lag, 0, device=y.device))
        if sequences.live is not None:
            final = torch.where(spread(sequences.live, final), final, 0)
        final = final.mT.to(call.x.dtype).contiguous()
    if call.update and old is not None and call.x.numel() > 0:
        _update(call, sequences, layout, old)
    return _finish(call, sequences, layout, y), final


def _history(call: Call, sequences: Sequences, old: Tensor | None) -> Tensor:
    """What comes before each sequence, as fp32 (batch, columns, dim)."""
    if old is None:
        return call.x.new_zeros((call.batch, call.lag, call.x.shape[1]), dtype=torch.float32)
    columns = old.shape[2]
    first = None if call.ring_positions is None else call.ring_positions.long() - call.lag
    if call.accepted is not None:
        first = torch.where(sequences.length > 0, call.accepted.long() - 1, 0)
    if first is not None and call.lag > 0:
        column = (first[:, None] + torch.arange(call.lag, device=old.device)) % columns
        history = old.mT.gather(1, column[..., None].expand(-1, -1, old.shape[1])).float()
    else:
        history = old.mT[:, : columns if call.shift else call.lag].float()
    for keep in (call.has_history, sequences.live):
        if keep is not None:  # select, not multiply: a stale slot may hold NaN
            history = torch.where(spread(keep, history), history, 0)
    return history


class _Dense:
    """Sequences of one length, as (batch, tokens, dim), behind their histories."""

    def __init__(self, call: Call, sequences: Sequences, history: Tensor) -> None:
        self.ids, self.first = call.seq_idx, history.shape[1]
        self.all = torch.cat([history, call.x.mT if call.x.dim() == 3 else call.x[:, None]], 1)

    def tap(self, back: int) -> Tensor:
        """For each token, the one `back` before it."""
        tap = self.all[:, self.first - back : self.all.shape[1] - back]
        if self.ids is None or back == 0:
            return tap
        earlier = (torch.arange(self.ids.shape[1], device=tap.device) - back).clamp(min=0)
        return torch.where((self.ids[:, earlier] == self.ids)[..., None], tap, 0)

    def rows(self, position: Tensor) -> Tensor:
        """The tokens at (batch, n) positions. Negative ones are history."""
        index = (position + self.first).clamp(0, max(self.all.shape[1] - 1, 0))
        return self.all.gather(1, index[..., None].expand(-1, -1, self.all.shape[2]))

    def by_token(self, mask: Tensor | None, outside: bool) -> Tensor | None:
        return None if mask is None else mask[:, None, None]


class _Packed:
    """The same for tokens laid end to end, as (tokens, dim), with all histories after them."""

    def __init__(self, call: Call, sequences: Sequences, history: Tensor) -> None:
        assert call.cu_seqlens is not None
        x, self.start = call.x, sequences.start
        self.sequence, self.index, self.inside = sequence_of_tokens(call.cu_seqlens, x.shape[0])
        if needing_gradients(call):  # padding may hold NaN, which would reach the weight's gradient
            x = torch.where(self.inside[:, None], x, 0)
        self.all = torch.cat([x, history.flatten(0, 1)])
        self.history_end = x.shape[0] + torch.arange(1, call.batch + 1, device=x.device) * history.shape[1]

    def tap(self, back: int) -> Tensor:
        if back == 0:
            return self.all[: self.index.shape[0]]
        start, history_end = take_rows(self.start, self.sequence), take_rows(self.history_end, self.sequence)
        return self._take(self.index - back, start, history_end)

    def rows(self, position: Tensor) -> Tensor:
        return self._take(position, self.start[:, None], self.history_end[:, None])

    def _take(self, position: Tensor, start: Tensor, history_end: Tensor) -> Tensor:
        return take_rows(self.all, position + torch.where(position < 0, history_end, start))

    def by_token(self, mask: Tensor | None, outside: bool) -> Tensor | None:
        if mask is None:
            return None if outside else self.inside[:, None]
        return torch.where(self.inside, take_rows(mask, self.sequence), outside)[:, None]


def _update(call: Call, sequences: Sequences, layout: _Dense | _Packed, old: Tensor) -> None:
    """Works out which token each column of the state takes, if any."""
    assert call.state is not None
    length, columns = sequences.length[:, None], old.shape[2]
    column = torch.arange(columns, device=old.device)
    if call.ring_positions is not None:
        earliest = (column - call.ring_positions.long()[:, None]) % columns
        position, taken = earliest + (length - 1 - earliest) // columns * columns, earliest < length
    elif call.accepted is not None:
        position = (column - call.lag + 1).expand(call.batch, -1)
        taken = position < length
    else:
        position = length + column - (columns if call.shift else call.lag)
        taken = position < length
    new = torch.where((taken & (length > 0))[..., None], layout.rows(position).to(old.dtype), old.mT).mT
    if sequences.live is None:
        call.state[: call.batch] = new
    else:
        put_where(call.state, (sequences.slot,), new, sequences.live & (sequences.length > 0))


def _finish(call: Call, sequences: Sequences, layout: _Dense | _Packed, y: Tensor) -> Tensor | None:
    def shaped(tokens: Tensor) -> Tensor:
        """From the layout's (..., tokens, dim) to the shape of x."""
        return tokens if tokens.dim() == 2 else tokens.mT if call.x.dim() == 3 else tokens[:, 0]

    y = shaped(y).to((call.x if call.out is None else call.out).dtype)
    if (live := layout.by_token(sequences.live, False)) is not None:
        y = torch.where(shaped(live), y, 0 if call.out is None else call.out)
    if (valid := layout.by_token(sequences.valid, True)) is not None:
        y = torch.where(shaped(valid), y, math.nan)  # it could not raise; let it not pass for an answer
    if call.out is not None:
        call.out.copy_(y)
        return None
    return y.mT.contiguous().mT if call.channels_last else y.contiguous()
