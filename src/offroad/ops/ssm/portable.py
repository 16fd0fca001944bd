"""The state space scan in torch, a chunk of tokens at a time, so that memory does not grow with length."""

import math
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from offroad.ops._indexing import put_where, spread, take_rows
from offroad.ops._modes import in_transform, needing_gradients
from offroad.ops.ssm import chunks
from offroad.ops.ssm.call import Call, as_given, with_all_axes
from offroad.ops.ssm.validate import check_values

# Floats in a chunk's largest temporary. The CPU's is sized for its caches.
_ROOM, _ROOM_ELSEWHERE = 1 << 19, 1 << 24
_LONGEST_CHUNK = 128


def run(given: Call) -> tuple[Tensor | None, ...]:
    valid, call = check_values(given), with_all_axes(given)
    live = None if call.slots is None else call.slots >= 0
    if live is not None and valid is not None:
        live = live & valid
    out, last, picked = _Scan(call).run(_first_states(call, live))

    if call.update and call.state is not None:
        if call.slots is None or live is None:
            call.state.copy_(last)
        else:
            put_where(call.state, (call.slots.long(),), last.to(call.state.dtype), live)
    if live is not None:
        out = torch.where(spread(live, out), out, 0)
        last = torch.where(spread(live, last), last, 0) if call.return_state else last
    if valid is not None:  # it could not raise; let it not pass for an answer
        if picked is None:
            out = torch.where(spread(valid, out), out, math.nan)
        else:
            picked = torch.where(spread(valid, picked), picked, math.nan)
    return as_given(given, out, last, picked)


def _first_states(call: Call, live: Tensor | None) -> Tensor:
    if call.state is None:
        return call.x.new_zeros((call.x.shape[0], *call.state_shape), dtype=torch.float32)
    if call.slots is None or live is None:
        return call.state.to(torch.float32, copy=call.x.shape[1] == 0)
    states = take_rows(call.state, call.slots.long()).float()
    return torch.where(spread(live, states), states, 0)  # a skipped row's slot may hold NaN


def _unexpanded(x: Tensor, *axes: int) -> Tensor:
    """Mamba-2's step repeats each head's numbers with a stride of 0, and one exp for them all is enough."""
    for axis in axes:
        x = x.narrow(axis, 0, 1) if x.stride(axis) == 0 and not x.requires_grad else x
    return x


def _by_tokens_twice(chunk: chunks.Chunk, state: Tensor) -> tuple[Tensor, Tensor]:
    """Runs again in backward. Autograd would keep every token's state, also for inference that omits no_grad."""
    return checkpoint(
        lambda state, *fields: chunks.by_tokens(chunks.Chunk(*fields), state),
        state, *chunk, use_reentrant=False, preserve_rng_state=False,
    )  # fmt: skip


class _Scan:
    def __init__(self, call: Call) -> None:
        self.call = call
        batch, tokens, heads, channels = call.x.shape
        self.groups = math.lcm(call.B.shape[2], call.C.shape[2])
        self.A = _unexpanded(call.A, 1, 2).float().unflatten(0, (self.groups, -1))
        self.dt = _unexpanded(call.dt, 3)
        self.bias = None if call.dt_bias is None else _unexpanded(call.dt_bias, 1).float()
        self.resets = None
        if (ids := call.seq_idx) is not None:
            self.resets = ids != torch.cat([torch.zeros_like(ids[:, :1]), ids[:, :-1]], 1)

        varying = (*self.A.shape[2:], self.dt.shape[3], 1 if self.bias is None else self.bias.shape[1])
        room = (_ROOM if call.x.is_cpu else _ROOM_ELSEWHERE) // (max(batch, 1) * heads)
        if max(varying) == 1 and tokens > 1:
            self.advance = chunks.by_products
            self.size = min(max(math.isqrt(room // 8) // 16 * 16, 16), _LONGEST_CHUNK)
        else:
            self.advance = chunks.by_tokens
            self.size = min(max(room // (channels * call.B.shape[3]), 1), _LONGEST_CHUNK)
            if tokens > max(self.size, 16) and needing_gradients(call) and not in_transform():
                self.advance, self.size = _by_tokens_twice, max(self.size, 16)

    def run(self, state: Tensor) -> tuple[Tensor, Tensor, Tensor | None]:
        call, outputs = self.call, []
        state = state.unflatten(1, (self.groups, -1))
        # An end's state is found from that at the start of its chunk.
        starts = None if call.ends is None else (call.ends.long() - 1).clamp(min=0) // self.size * self.size
        kept = state
        for start in range(0, call.x.shape[1], self.size):
            if starts is not None:
                kept = torch.where(spread(starts == start, state), state, kept)
            span = slice(start, start + self.size)
            chunk = self._chunk(lambda x: x[:, span])  # noqa: B023
            y, state = self.advance(chunk, state)
            y = y.flatten(2, 3)
            if call.D is not None:
                y = torch.addcmul(y, call.D.float(), chunk.x.flatten(2, 3))
            if call.z is not None:
                y = y * F.silu(call.z[:, span].float())
            outputs.append(y.to(call.x.dtype))
        out = outputs[0] if len(outputs) == 1 else torch.cat(outputs, 1) if outputs else call.x.clone()
        return out, state.flatten(1, 2), None if starts is None else self._pick(starts, kept)

    def _pick(self, starts: Tensor, states: Tensor) -> Tensor:
        assert self.call.ends is not None
        tokens, states = self.call.x.shape[1], states.expand(starts.shape[0], *states.shape[1:])
        if tokens:
            index = starts[:, None] + torch.arange(min(self.size, tokens), device=starts.device)
            used = index < self.call.ends[:, None]
            chunk = self._chunk(lambda x: x[0][index.clamp(max=tokens - 1)])
            dt = torch.where(spread(used, chunk.dt), chunk.dt, 0)
            resets = None if chunk.resets is None else chunk.resets & used
            states = self.advance(chunk._replace(dt=dt, resets=resets), states)[1]
        return states.flatten(1, 2).clone(memory_format=torch.contiguous_format)

    def _chunk(self, take: Callable[[Tensor], Tensor]) -> chunks.Chunk:
        call = self.call
        dt = take(self.dt).float()
        if self.bias is not None:
            dt = dt + self.bias
        if call.softplus:
            dt = F.softplus(dt)
        if (call.dt_min, call.dt_max) != (-math.inf, math.inf):
            dt = dt.clamp(call.dt_min, call.dt_max)
        x, dt = (y.unflatten(2, (self.groups, -1)) for y in (take(call.x).float(), dt))
        B, C = (self._for_each_group(take(y).float()) for y in (call.B, call.C))
        return chunks.Chunk(x, dt, self.A, B, C, None if self.resets is None else take(self.resets))

    def _for_each_group(self, x: Tensor) -> Tensor:
        repeats = self.groups // x.shape[2]
        return x if repeats == 1 else x[:, :, :, None].expand(-1, -1, -1, repeats, -1).flatten(2, 3)
