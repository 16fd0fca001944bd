"""causal-conv1d's `*_ref` functions, in plain torch. Programs check the kernels against them, so they use none of ours."""

from itertools import pairwise
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from offroad.shims._conv import is_silu


def _convolved(
    columns: Tensor, weight: Tensor, bias: Tensor | None, activation: str | None, ids: Tensor | None = None
) -> Tensor:
    """`columns` are the history and then the tokens. With `ids`, a tap counts only within its sequence."""
    columns, weight, width = columns.float(), weight.float(), weight.shape[1]
    tokens = columns.shape[2] - width + 1
    y: Any = 0 if bias is None else bias.float()[:, None]
    for tap in range(width):
        term = columns[..., tap : tap + tokens] * weight[:, tap, None]
        if ids is not None:
            sources = (torch.arange(tokens, device=ids.device) + tap - width + 1).clamp(min=0)
            term = term * (ids[:, sources] == ids)[:, None]
        y = y + term
    y = F.silu(y) if is_silu(activation) else y
    return y if ids is None else y * (ids >= 0)[:, None]


def causal_conv1d_ref(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    initial_states: Tensor | None = None,
    return_final_states: bool = False,
    final_states_out: Tensor | None = None,
    activation: str | None = None,
    seq_idx: Tensor | None = None,
) -> Any:
    history = x.new_zeros(*x.shape[:2], weight.shape[1] - 1) if initial_states is None else initial_states
    columns = torch.cat([history.float(), x.float()], 2)
    y = _convolved(columns, weight, bias, activation, seq_idx).to(x.dtype)
    if not return_final_states:
        return y
    final = columns[..., x.shape[2] :].to(x.dtype)
    return y, final if final_states_out is None else final_states_out.copy_(final)


def causal_conv1d_update_ref(
    x: Tensor,
    conv_state: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    activation: str | None = None,
    cache_seqlens: Tensor | None = None,
) -> Tensor:
    new, kept, reach = x[..., None] if x.dim() == 2 else x, conv_state.shape[2], weight.shape[1] - 1
    if cache_seqlens is None:
        columns = torch.cat([conv_state[..., kept - reach :], new], 2)
        conv_state.copy_(torch.cat([conv_state, new], 2)[..., new.shape[2] :])
    else:
        steps = torch.arange(-reach, new.shape[2], device=x.device)
        places = ((cache_seqlens[:, None, None] + steps) % kept).expand(-1, x.shape[1], -1)
        columns = torch.cat([conv_state.gather(2, places[..., :reach]), new], 2)
        conv_state.scatter_(2, places[..., reach:][..., -kept:], new[..., -kept:].to(conv_state.dtype))
    return _convolved(columns, weight, bias, activation).to(x.dtype).view(x.shape)


def causal_conv1d_varlen_states_ref(x: Tensor, cu_seqlens: Tensor, state_len: int) -> Tensor:
    states, edges = x.new_zeros(len(cu_seqlens) - 1, state_len, x.shape[1]), cu_seqlens.tolist()
    for row, (start, end) in enumerate(pairwise(edges)):
        tail = x[max(start, end - state_len) : end]
        states[row, state_len - len(tail) :] = tail
    return states.mT
