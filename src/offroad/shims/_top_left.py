"""Causal attention in which query i sees keys 0 to i, as in xformers and FlashAttention before 2.1."""

from typing import Any

import torch
from torch import Tensor

from offroad.ops.attention import attention


def top_left_attention(q: Tensor, k: Tensor, v: Tensor, **options: Any) -> tuple[Tensor, Tensor | None]:
    """The attention op with `causal`, which itself aligns the last query with the last key."""
    edges_q, edges_k = options.get("cu_seqlens_q"), options.get("cu_seqlens_k")
    options["causal"] = True
    if edges_q is None and edges_k is None and q.dim() == k.dim() == v.dim() == 4:
        queries = q.shape[1]
        k, v = k[:, :queries], v[:, :queries]
        if queries > k.shape[1]:
            options |= {"causal": False, "window": (-1, queries - k.shape[1])}
        return attention(q, k, v, **options)
    if edges_q is edges_k or edges_q is None or edges_k is None or edges_q.shape != edges_k.shape:
        return attention(q, k, v, **options)  # the two agree, or the op refuses the call

    # The leading square of each sequence is causal, and any later query sees every key.
    lengths = edges_q.diff()
    square = torch.minimum(lengths, edges_k.diff()).to(edges_q.dtype)
    out, lse = attention(q, k, v, seqlens_q=square, seqlens_k=square, **options)
    if q.device.type == "cpu" and not torch.compiler.is_compiling() and torch.equal(square, lengths):
        return out, lse
    options["causal"] = False
    rest, rest_lse = attention(q, k, v, **options)
    rows = torch.arange(q.shape[0], device=q.device)
    sequence = (rows[:, None] >= edges_q[1:-1]).sum(-1)
    inside = rows - edges_q[sequence] < square[sequence]
    if lse is not None and rest_lse is not None:
        lse = torch.where(inside, lse, rest_lse)
    return torch.where(inside[:, None, None], out, rest), lse
