"""Attention under a custom mask, or with ALiBi over later keys, which the op does not take."""

import math

import torch
from torch import Tensor

from offroad.ops._indexing import spread, take_rows
from offroad.shims._flash import merge
from offroad.shims.flashinfer._batch import Batch, Scoring

_SCORES_PER_BLOCK = 1 << 22
_KEY_BLOCK = 2048


def _weights(logits: Tensor) -> tuple[Tensor, Tensor]:
    """A softmax that gives zeros where all are -inf, and its LSE."""
    lse = logits.logsumexp(-1, keepdim=True)
    return (logits - torch.where(lse == -math.inf, 0, lse)).exp(), lse.squeeze(-1)


def attend(
    q: Tensor, k: Tensor, v: Tensor, batch: Batch, scoring: Scoring, scale: float, slopes: Tensor | None
) -> tuple[Tensor, Tensor]:
    """On unpaged tensors, a block of each sequence at a time. Returns fp32, and the LSE in base e."""
    tokens, heads, _ = q.shape
    queries = tokens if batch.most_queries is None else batch.most_queries
    keys = len(k) if batch.most_keys is None else batch.most_keys
    q_lens, kv_lens = batch.qo_indptr.diff().long()[:, None], batch.kv_lens.long()[:, None]
    # The last row takes the padding.
    out = q.new_zeros((tokens + 1, heads, v.shape[-1]), dtype=torch.float32)
    lse = q.new_full((tokens + 1, heads), -math.inf, dtype=torch.float32)
    step = max(1, _SCORES_PER_BLOCK // max(1, len(q_lens) * heads * min(keys, _KEY_BLOCK)))

    def block(x: Tensor, indptr: Tensor, lengths: Tensor, index: Tensor) -> Tensor:
        """(batch, kv_heads, group, tokens, dim). Unused slots may hold NaN, which a weight of zero would keep."""
        taken = take_rows(x, indptr[:-1, None] + index).float()
        taken = torch.where(spread(index < lengths, taken), taken, 0)
        return taken.transpose(1, 2).unflatten(1, (k.shape[1], -1))

    for first_query in range(0, queries, step):
        query = torch.arange(first_query, min(first_query + step, queries), device=q.device)
        rows = torch.where(query < q_lens, batch.qo_indptr[:-1, None] + query, tokens)
        scaled = block(q, batch.qo_indptr, q_lens, query) * scale
        for first_key in range(0, keys, _KEY_BLOCK):
            key = torch.arange(first_key, min(first_key + _KEY_BLOCK, keys), device=q.device)
            some_k, some_v = (block(x, batch.kv_indptr, kv_lens, key)[:, :, 0] for x in (k, v))
            shape = (len(q_lens), heads, len(query), -1)
            scores = (scaled.flatten(2, 3) @ some_k.mT).view(*shape[:3], len(key))
            if scoring.logits_soft_cap:
                scores = torch.tanh(scores / scoring.logits_soft_cap) * scoring.logits_soft_cap
            if slopes is not None:
                scores = scores + slopes[:, None, None] * (key - query[:, None])
            seen = _seen(
                batch, scoring.window_left, query[:, None], key, q_lens[..., None], kv_lens[..., None]
            )
            weights, sums = _weights(torch.where(seen[:, None], scores, -math.inf))
            part = (weights.view(*some_v.shape[:2], -1, len(key)) @ some_v).view(shape).transpose(1, 2)
            out[rows], lse[rows] = merge(torch.stack([out[rows], part]), torch.stack([lse[rows], sums.mT]))
    return out[:-1], lse[:-1]


def _seen(batch: Batch, window: int, query: Tensor, key: Tensor, q_lens: Tensor, kv_lens: Tensor) -> Tensor:
    """(batch, queries, keys). A custom mask takes the place of `causal`, but not of the window."""
    seen = (query < q_lens) & (key < kv_lens)
    if window >= 0:
        seen = seen & (key >= query + kv_lens - q_lens - window)
    if batch.mask is None or batch.mask_indptr is None:
        return seen
    bit = query * kv_lens + key
    byte = take_rows(batch.mask, batch.mask_indptr[:-1, None, None] + bit // 8)
    return seen & ((byte >> bit % 8) & 1).bool()
