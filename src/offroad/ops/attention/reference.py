"""Attention as its definition reads, in float64 on the CPU. The oracle: slow, and never a back end."""

import math

import torch
from torch import Tensor

from offroad.ops.attention.call import Call
from offroad.ops.rotary.reference import rotate


def run(call: Call) -> tuple[Tensor, Tensor | None]:
    """Float64 results for a valid call. Appends to the caches as the back ends do."""
    out = torch.zeros(*call.q.shape[:-1], call.v.shape[-1], dtype=torch.float64)
    lse = torch.full(call.q.shape[:-1], -math.inf, dtype=torch.float64)
    ends = [_append(call, b) for b in range(call.batch)]
    for b, end in enumerate(ends):
        queries = _tokens(call.cu_seqlens_q, b)
        count = _entry(call.seqlens_q, b, len(call.q[queries]))
        slots = [_slot(call, b, t) for t in range(_entry(call.leftpad_k, b, 0), end)]
        k, v = (_stack(cache, slots) for cache in (call.k, call.v))
        q = call.q[queries][:count]
        if call.rotary_cos is not None:
            q = _rotated(call, b, q, step=1 if call.rotates_each_query else 0)
        qv = None if call.qv is None else call.qv[queries][:count].double()
        out[queries][:count], lse[queries][:count] = _attend(call, b, q.double(), k, v, qv)
    return out, lse.transpose(-1, -2) if call.return_lse else None


def _entry(values: Tensor | None, b: int, absent: int) -> int:
    return absent if values is None else int(values[b])


def _tokens(cu_seqlens: Tensor | None, b: int) -> int | slice:
    return b if cu_seqlens is None else slice(int(cu_seqlens[b]), int(cu_seqlens[b + 1]))


def _slot(call: Call, b: int, t: int) -> tuple[int, ...]:
    row = _entry(call.cache_rows, b, b)
    if call.page_table is not None:
        page_size = call.k.shape[1]
        return int(call.page_table[row, t // page_size]), t % page_size
    return (row, t) if call.cu_seqlens_k is None else (int(call.cu_seqlens_k[b]) + t,)


def _stack(cache: Tensor, slots: list[tuple[int, ...]]) -> Tensor:
    if not slots:
        return torch.zeros(0, *cache.shape[-2:], dtype=torch.float64)
    return torch.stack([cache[slot].double() for slot in slots])


def _rotated(call: Call, b: int, x: Tensor, step: int) -> Tensor:
    assert call.rotary_cos is not None and call.rotary_sin is not None
    start = _entry(call.rotary_offsets, b, _entry(call.seqlens_k, b, 0))
    positions = start + step * torch.arange(len(x))
    cos, sin = call.rotary_cos.double()[positions], call.rotary_sin.double()[positions]
    return rotate(x.double(), cos, sin, call.rotary_interleaved).to(x.dtype)


def _append(call: Call, b: int) -> int:
    """Write sequence b's new tokens, and return the slot after its last key."""
    if call.cu_seqlens_k is not None:
        held = int(call.cu_seqlens_k[b + 1] - call.cu_seqlens_k[b])
    else:
        held = call.k.shape[1] * (1 if call.page_table is None else call.page_table.shape[1])
    held = _entry(call.seqlens_k, b, held)
    if call.k_new is None or call.v_new is None:
        return held
    k, v = (new[_tokens(call.cu_seqlens_new, b)] for new in (call.k_new, call.v_new))
    if call.rotary_cos is not None:
        k = _rotated(call, b, k, step=1)
    for t in range(len(k)):
        call.k[_slot(call, b, held + t)] = k[t]
        call.v[_slot(call, b, held + t)] = v[t]
    return held + len(k)


def _attend(call: Call, b: int, q: Tensor, k: Tensor, v: Tensor, qv: Tensor | None) -> tuple[Tensor, Tensor]:
    heads = q.shape[1]
    kv_head = torch.arange(heads) // (heads // k.shape[1])
    q, k, v = (
        x if descale is None else x * descale[b, kv_head, None].double()
        for x, descale in (
            (q, call.q_descale),
            (k[:, kv_head], call.k_descale),
            (v[:, kv_head], call.v_descale),
        )
    )
    scores = torch.einsum("ihd,jhd->hij", q, k)
    if qv is not None:
        scores = scores + torch.einsum("ihd,jhd->hij", qv, v)
    scores = scores * call.score_scale
    if call.softcap > 0:
        scores = call.softcap * torch.tanh(scores / call.softcap)

    key = torch.arange(len(k))[None, :]
    position = torch.arange(len(q))[:, None] + len(k) - len(q)
    if call.alibi_slopes is not None:
        slopes = call.alibi_slopes.expand(call.batch, heads)[b].double()
        scores = scores - slopes[:, None, None] * (position - key).abs()
    keep = torch.ones(len(q), len(k), dtype=torch.bool)
    if call.left >= 0:
        keep &= position - key <= call.left
    if call.right >= 0:
        keep &= key - position <= call.right
    if call.chunk > 0:
        keep &= key // call.chunk == position // call.chunk

    sinks = torch.full([heads], -math.inf) if call.sinks is None else call.sinks
    logits = torch.cat(
        [scores.masked_fill(~keep, -math.inf), sinks.double()[:, None, None].expand(-1, len(q), 1)], -1
    )
    blind = (logits == -math.inf).all(-1, keepdim=True)
    logits = logits.masked_fill(blind, 0)
    weights = logits.softmax(-1).masked_fill(blind, 0)[..., :-1]
    lse = logits.logsumexp(-1).masked_fill(blind[..., 0], -math.inf)
    return torch.einsum("hij,jhd->ihd", weights, v), lse.T
