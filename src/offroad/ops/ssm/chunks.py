"""Advances fp32 states (batch, groups, heads in a group, channels, size) by one chunk of tokens."""

from typing import NamedTuple

import torch
from torch import Tensor


class Chunk(NamedTuple):
    """fp32 tokens. An axis along which `dt` or `A` does not vary has size 1."""

    x: Tensor  # (batch, tokens, groups, heads in a group, channels)
    dt: Tensor  # the same; 0 for a token that must change nothing
    A: Tensor  # (groups, heads in a group, channels, size)
    B: Tensor  # (batch, tokens, groups, size)
    C: Tensor
    resets: Tensor | None  # bool (batch, tokens): the state is zeroed before these


def by_products(chunk: Chunk, state: Tensor) -> tuple[Tensor, Tensor]:
    """Mamba-2's form, for one decay a head. Returns the outputs and the new state."""
    x, dt, A, B, C, resets = chunk
    log_decay = (dt * A[..., 0])[..., 0].movedim(1, 3)
    token = torch.arange(x.shape[1], device=x.device)
    # Each span is summed by itself, since differences of one running sum would cancel.
    spans = torch.where(token[:, None] > token, log_decay[..., None], 0).cumsum(3)
    sees, carried = token[:, None] >= token, log_decay.cumsum(3).exp()
    if resets is not None:
        number = resets.cumsum(1)[:, None, None]
        sees, carried = sees & (number[..., None] == number[..., None, :]), carried * (number == 0)
    left = torch.where(sees, spans.exp(), 0)

    inputs, B, C = (dt * x).movedim(1, 3), B.transpose(1, 2), C.transpose(1, 2)
    within = (left * (C @ B.mT)[:, :, None]) @ inputs
    before = (C @ state.flatten(2, 3).mT).unflatten(3, x.shape[3:]).transpose(2, 3)
    added = (inputs * left[..., -1, :, None]).mT.flatten(2, 3) @ B
    return (
        torch.addcmul(within, before, carried[..., None]).movedim(3, 1),
        torch.addcmul(added.unflatten(2, x.shape[3:]), state, carried[..., -1, None, None]),
    )


def by_tokens(chunk: Chunk, state: Tensor) -> tuple[Tensor, Tensor]:
    """Mamba's form, which holds every token's state. Returns the outputs and the new state."""
    x, dt, A, B, C, resets = chunk
    kept, states = (dt[..., None] * A).exp(), (dt * x)[..., None] * B[:, :, :, None, None]
    if resets is not None:
        kept = torch.where(resets[:, :, None, None, None, None], 0, kept)
    if x.is_cpu or x.shape[1] == 1:
        each = []
        for decay, added in zip(kept.unbind(1), states.unbind(1), strict=True):
            each.append(state := torch.addcmul(added, decay, state))
        states = torch.stack(each, 1) if len(each) > 1 else state[:, None]
    else:  # more arithmetic in far fewer launches: each round doubles the span that a token has seen
        span = 1
        while span < x.shape[1]:
            later = torch.addcmul(states[:, span:], kept[:, span:], states[:, :-span])
            states = torch.cat([states[:, :span], later], 1)
            kept = torch.cat([kept[:, :span], kept[:, span:] * kept[:, :-span]], 1)
            span *= 2
        states = torch.addcmul(states, kept, state[:, None])
        state = states[:, -1].clone()
    return (C[:, :, :, None] @ states.flatten(3, 4).mT).reshape(x.shape), state
