"""fla's `naive_*` functions, in plain torch. Programs check the kernels against them, so they use none of ours.

All run token by token, so a `chunk_size` changes nothing.
"""

from typing import Any

import torch
from torch import Tensor

from offroad.shims._mamba_reference import segsum

Results = tuple[Tensor, Tensor | None]


def _by_token(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor | None,
    beta: Tensor | None,
    scale: float | None,
    state: Tensor | None,
    keeps_state: bool,
    dtype: torch.dtype = torch.float32,
) -> Results:
    """The delta rule, or without `beta` linear attention. g is for each head or for each key channel."""
    q, k = (x.float().repeat_interleave(v.shape[2] // x.shape[2], 2) for x in (q, k))
    q, v = q * (q.shape[3] ** -0.5 if scale is None else scale), v.float()
    state = v.new_zeros(len(v), *k.shape[2:], v.shape[3]) if state is None else state.float()

    def tokens(x: Tensor | None) -> Any:
        return [None] * v.shape[1] if x is None else x.float().view(*x.shape[:3], -1).unbind(1)

    rows = [v[:, :0]]
    for query, key, value, decay, rate in zip(*map(tokens, (q, k, v, g, beta)), strict=True):
        state = state if decay is None else state * decay.exp()[..., None]
        value = value if rate is None else rate * (value - (key[..., None, :] @ state)[..., 0, :])
        state = torch.addcmul(state, key[..., None], value[..., None, :])
        rows.append((query[..., None, :] @ state).transpose(1, 2))
    return torch.cat(rows, 1).to(dtype), state if keeps_state else None


def naive_recurrent_gated_delta_rule(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    beta: Tensor,
    g: Tensor,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
) -> Results:
    return _by_token(q, k, v, g, beta, scale, initial_state, output_final_state)


def naive_chunk_gated_delta_rule(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    chunk_size: int = 64,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
) -> Results:
    return _by_token(q, k, v, g, beta, scale, initial_state, output_final_state)


def naive_recurrent_kda(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
) -> Results:
    return _by_token(q, k, v, g, beta, scale, initial_state, output_final_state, v.dtype)


def naive_chunk_kda(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    chunk_size: int = 64,
) -> Results:
    return _by_token(q, k, v, g, beta, scale, initial_state, output_final_state, v.dtype)


def naive_recurrent_gla(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    gk: Tensor,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
) -> Results:
    return _by_token(q, k, v, gk, None, None, initial_state, output_final_state, q.dtype)


def naive_recurrent_simple_gla(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = True,
) -> Results:
    return _by_token(q, k, v, g, None, scale, initial_state, output_final_state, q.dtype)


def naive_chunk_simple_gla(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    chunk_size: int = 64,
    scale: float | None = None,
) -> Results:
    return _by_token(q, k, v, g, None, scale, initial_state, output_final_state)


def naive_parallel_simple_gla(
    q: Tensor, k: Tensor, v: Tensor, g: Tensor | None, scale: float | None = None
) -> tuple[Tensor, Tensor]:
    """The result, and each head's weights of the tokens."""
    q, k, v = (x.float().transpose(1, 2) for x in (q, k, v))
    weights = q @ k.mT * (q.shape[3] ** -0.5 if scale is None else scale)
    weights = weights.tril() if g is None else weights * segsum(g.float().mT).exp()
    return (weights @ v).transpose(1, 2), weights


def delta_rule_recurrence(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    beta: Tensor,
    initial_state: Tensor | None = None,
    output_final_state: bool = True,
) -> Results:
    """Heads come before tokens."""
    q, k, v, beta = (x.transpose(1, 2) for x in (q, k, v, beta))
    out, state = _by_token(q, k, v, None, beta, None, initial_state, output_final_state, q.dtype)
    return out.transpose(1, 2), state


def delta_rule_chunkwise(q: Tensor, k: Tensor, v: Tensor, beta: Tensor, chunk_size: int = 32) -> Results:
    return delta_rule_recurrence(q, k, v, beta)


def naive_retention(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """Heads come before tokens."""
    q, k, v = (x.transpose(1, 2) for x in (q, k, v))
    g = (1 - 0.5 ** torch.arange(5.0, 5 + q.shape[2], device=q.device)).log().expand(q.shape[:3])
    return _by_token(q, k, v, g, None, None, None, False, q.dtype)[0].transpose(1, 2)


def naive_recurrent_linear_attn(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    scale: float | None = None,
    initial_state: Any = None,
    output_final_state: bool = False,
    normalize: bool = False,
) -> tuple[Tensor, Any]:
    scale = q.shape[3] ** -0.5 if scale is None else scale
    state, keys = initial_state if isinstance(initial_state, tuple) else (initial_state, None)
    out, final = _by_token(q, k, v, None, None, scale, state, output_final_state)
    if not normalize:
        return out.to(q.dtype), final
    keys = k.float().cumsum(1) + (0 if keys is None else keys)
    out = out / ((q.float() * keys).sum(3, keepdim=True) * scale + 1e-10)
    return out.to(q.dtype), (final, keys[:, -1:]) if output_final_state else None


def naive_chunk_linear_attn(
    q: Tensor, k: Tensor, v: Tensor, scale: float | None = None, normalize: bool = False
) -> Tensor:
    return naive_recurrent_linear_attn(q, k, v, scale, normalize=normalize)[0]
