"""xformers' rotary embedding, which also writes the new keys and values to a padded cache."""

import math
from typing import Any

import torch
from torch import Tensor

from offroad.base.errors import InputError
from offroad.ops._indexing import put_where, sequence_of_tokens
from offroad.ops._modes import plain_torch
from offroad.shims._common import check_out, overwrite, require

__all__ = KERNELS = ["rope_padded"]


def _stretched(frequencies: Tensor, context: float, factor: float, low: float, high: float) -> Tensor:
    """Llama 3's rule: slow waves are slowed by `factor`, fast ones are kept, and those between are blended."""
    turns = context * frequencies / (2 * math.pi)
    kept = ((turns - low) / (high - low)).clamp(0, 1) if high != low else (turns >= high).to(turns.dtype)
    return frequencies * (kept + (1 - kept) / factor)


def _rotated(x: Tensor, angles: Tensor, adjacents: bool) -> Tensor:
    angles = angles.reshape(len(angles), *[1] * (x.dim() - 2), angles.shape[-1])
    axis = -1 if adjacents else -2
    a, b = x.to(angles.dtype).unflatten(-1, (-1, 2) if adjacents else (2, -1)).unbind(axis)
    cos, sin = angles.cos(), angles.sin()
    return torch.stack([a * cos - b * sin, a * sin + b * cos], axis).flatten(-2).to(x.dtype)


def _one_if_shared(x: Tensor) -> Tensor:
    return x[..., :1, :] if x.stride(-2) == 0 else x


def _check(xq: Tensor, new: dict[str, Tensor], caches: dict[str, Tensor], tokens: int, slots: int) -> None:
    if xq.dim() not in (4, 5) or xq.shape[:2] != (1, tokens) or xq.shape[-1] % 2:
        raise InputError(
            f"xq must have shape (1, {tokens}, [groups,] heads, an even dim), not {tuple(xq.shape)}"
        )
    heads = new["xk"].shape[-2:-1]
    for group, length in ((new, tokens), (caches, slots)):
        for name, x in group.items():
            check_out(name, x, (1, length, *xq.shape[2:-2], *heads, xq.shape[-1]), x.dtype, xq.device)


def rope_padded(
    xq: Tensor,
    xk: Tensor,
    xv: Tensor,
    cache_k: Tensor,
    cache_v: Tensor,
    attn_bias: Any,
    *,
    theta: float = 10000.0,
    linear_scale: float = 1.0,
    use_dynamic_scaling: bool = False,
    dynamic_old_context_len: float = 8192.0,
    dynamic_scale_factor: float = 16.0,
    dynamic_low_freq_factor: float = 1.0,
    dynamic_high_freq_factor: float = 32.0,
    out_q: Tensor | None = None,
    first_seqpos: Tensor | None = None,
    seqpos: Tensor | None = None,
    adjacents: bool = True,
    internal_dtype: str = "",
) -> Tensor:
    """Each sequence's new tokens take the last of the slots that `attn_bias` gives it. Returns the queries."""
    queries, keys = attn_bias.q_seqinfo, attn_bias.k_seqinfo
    tokens, batch = queries.seqstart_py[-1], len(queries.seqstart_py) - 1
    xk, xv, cache_k, cache_v = map(_one_if_shared, (xk, xv, cache_k, cache_v))
    caches = {"cache_k": cache_k, "cache_v": cache_v}
    _check(xq, {"xk": xk, "xv": xv}, caches, tokens, keys.seqstart_py[-1])
    if out_q is not None:
        check_out("out_q", out_q, xq.shape, out_q.dtype, xq.device)
    if first_seqpos is not None and seqpos is not None:
        raise InputError("seqpos cannot be combined with first_seqpos")
    for name, given, size in (("first_seqpos", first_seqpos, batch), ("seqpos", seqpos, tokens)):
        if given is not None and given.shape != (size,):
            raise InputError(f"{name} must have shape ({size},), not {tuple(given.shape)}")
    if internal_dtype not in ("", "f32", "f64"):
        raise InputError(f"internal_dtype must be '', 'f32' or 'f64', not {internal_dtype!r}")

    edges, starts, lengths = (x.to(xq.device).long() for x in (queries.seqstart, keys.seqstart, keys.seqlen))
    sequence, index, _ = sequence_of_tokens(edges, tokens)
    place = (lengths - edges.diff())[sequence] + index
    fits = (place >= 0) & (place < starts.diff()[sequence])
    require(fits, "attn_bias must give each sequence at least its new tokens, and at most its padding")
    if seqpos is None:
        seqpos = place if first_seqpos is None else place + first_seqpos[sequence]

    wide = torch.float64 if internal_dtype == "f64" or xq.dtype == torch.float64 else torch.float32
    with plain_torch(xq.device.type, () if torch.compiler.is_compiling() else (cache_k, cache_v)):
        frequencies = theta ** (
            torch.arange(0, xq.shape[-1], 2, dtype=wide, device=xq.device) / -xq.shape[-1]
        )
        if use_dynamic_scaling:
            frequencies = _stretched(
                frequencies, dynamic_old_context_len, dynamic_scale_factor, dynamic_low_freq_factor,
                dynamic_high_freq_factor,
            )  # fmt: skip
        angles = seqpos[:, None].to(wide) * frequencies / linear_scale
        rotated = _rotated(xq[0], angles, adjacents)[None]
        for cache, rows in ((cache_k, _rotated(xk[0], angles, adjacents)), (cache_v, xv[0].clone())):
            put_where(cache[0], (starts[sequence] + place,), rows.to(cache.dtype), fits)
    return rotated if out_q is None else overwrite(out_q, rotated)
