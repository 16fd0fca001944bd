"""Attention in vectorised torch, for any device: a streaming softmax over blocks, with no host sync.

Sequences are padded to a common length one block at a time, so memory is linear in length. Where the
device's fused SDPA computes the same thing, it takes the whole call, or a block of queries.
"""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from offroad.ops._indexing import put_where, sequence_of_tokens, spread
from offroad.ops._library import save_fields, saved_fields
from offroad.ops._modes import in_transform, needing_gradients, plain_torch
from offroad.ops.attention import decode, sdpa
from offroad.ops.attention.call import FP8, LONGEST, Call
from offroad.ops.attention.validate import Sequences, capacity, locate
from offroad.ops.rotary.portable import rotate

_KEY_BLOCK = 1024
_QUERY_BLOCKS = (16, 256)  # the least and the most
_SCORES_PER_BLOCK = {"cpu": 1 << 21}  # sized for its caches
_SCORES_PER_BLOCK_ELSEWHERE = 1 << 25


class _Group(NamedTuple):
    """Sequences that are padded together, with bounds on them that the host knows."""

    sequences: Sequences
    queries: int
    keys: int
    least_shift: int  # of a query's position over its index: k_len - q_len
    most_shift: int
    dense: bool = False  # the whole batch, with every token in use: blocks are slices


class _Block(NamedTuple):
    group: _Group
    tokens: range
    rows: Tensor  # (sequences, tokens): where each goes in the flat output, whose last row takes padding


def run(call: Call) -> tuple[Tensor, Tensor | None]:
    may_fuse = sdpa.computes(call) and not (needing_gradients(call) or in_transform())
    is_plain = _is_dense(call) and max(call.q.shape[1], call.k.shape[1]) <= LONGEST  # or `locate` refuses it
    if may_fuse and is_plain and (whole := sdpa.whole(call)) is not None:
        return whole, None
    if may_fuse and not call.q.is_cpu and decode.takes(call, _most_gathered(call)):
        return decode.run(call), None
    sequences = locate(call)
    if call.batch > 0 and call.k_new is not None and call.k.shape[0] > 0 and capacity(call) > 0:
        _append(call, sequences)
    blocks = list(_blocks(call, sequences))
    if needing_gradients(call) and not in_transform():
        out, lse = _Recomputed.apply(blocks, *call)
    else:
        out, lse = _attend_blocks(call, blocks, may_fuse)
    shape = call.q.shape[:-1]
    out = out[:-1].view(*shape, out.shape[-1])
    return out, lse[:-1].view(shape).mT.contiguous() if call.return_lse else None


def _score_budget(call: Call) -> int:
    return _SCORES_PER_BLOCK.get(call.q.device.type, _SCORES_PER_BLOCK_ELSEWHERE)


def _most_gathered(call: Call) -> int:
    return 8 * _score_budget(call)


def _blocks(call: Call, sequences: Sequences) -> Iterator[_Block]:
    *rows, heads, _ = call.q.shape
    for group in _groups(call, sequences) if call.batch > 0 and call.q.shape[-3] > 0 else ():
        part = group.sequences
        start = part.q_start if call.q.dim() == 3 else part.number * call.q.shape[1]
        size = _score_budget(call) // (len(start) * heads * max(1, min(group.keys, _KEY_BLOCK)))
        size = min(max(size, _QUERY_BLOCKS[0]), _QUERY_BLOCKS[1])
        for first in range(0, group.queries, size):
            tokens = range(first, min(first + size, group.queries))
            token = _arange(tokens, start)
            used = token < part.q_len[:, None]
            yield _Block(group, tokens, torch.where(used, start[:, None] + token, math.prod(rows)))


def _attend_blocks(call: Call, blocks: list[_Block], may_fuse: bool = False) -> tuple[Tensor, Tensor]:
    shape = (math.prod(call.q.shape[:-2]) + 1, call.q.shape[-2])
    out = call.q.new_zeros((*shape, call.v.shape[-1]), dtype=call.out_dtype)
    lse = call.q.new_full(shape, -math.inf, dtype=torch.float32)
    for group, tokens, rows in blocks:
        block_out = _attend_fused(call, group, tokens) if may_fuse else None
        if block_out is None:
            block_out, lse[rows] = _attend(call, group, tokens)
        out[rows] = block_out.to(out.dtype)
    return out, lse


class _Recomputed(torch.autograd.Function):
    """Keeps no scores for backward, so memory stays linear when a caller has left gradients on."""

    @staticmethod
    def forward(ctx: Any, blocks: list[_Block], *fields: Any) -> tuple[Tensor, Tensor]:
        ctx.blocks = blocks
        save_fields(ctx, fields)
        return _attend_blocks(Call(*fields), blocks)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, out_grad: Tensor, lse_grad: Tensor) -> Any:
        fields = saved_fields(ctx)
        leaves = {
            i: fields[i].detach().float().requires_grad_()
            for i, needed in enumerate(ctx.needs_input_grad[1:])
            if needed
        }
        call = Call._make(leaves.get(i, field) for i, field in enumerate(fields))
        with torch.enable_grad(), plain_torch(out_grad.device.type):
            for group, tokens, rows in ctx.blocks:
                out, lse = _attend(call, group, tokens)
                loss = (out * out_grad[rows]).sum() + (lse * lse_grad[rows]).sum()
                if loss.requires_grad:
                    loss.backward(inputs=list(leaves.values()))
        grads = {i: torch.zeros_like(leaf) if leaf.grad is None else leaf.grad for i, leaf in leaves.items()}
        return None, *(grads[i].to(field.dtype) if i in grads else None for i, field in enumerate(fields))


def _arange(span: range, like: Tensor) -> Tensor:
    return torch.arange(span.start, span.stop, device=like.device)


def _is_indexed(call: Call) -> bool:
    indices = (call.seqlens_q, call.seqlens_k, call.leftpad_k, call.cache_rows, call.page_table)
    return any(tensor is not None for tensor in indices)


def _is_dense(call: Call) -> bool:
    return call.q.dim() == call.k.dim() == 4 and not _is_indexed(call)


def _groups(call: Call, sequences: Sequences) -> Iterator[_Group]:
    queries, keys = call.q.shape[-3], capacity(call) if call.k.shape[0] else 0
    if _is_dense(call):
        yield _Group(sequences, queries, keys, keys - queries, keys - queries, dense=True)
    elif call.q.is_cpu:
        yield from _groups_by_length(sequences)
    else:
        queries = queries if call.max_seqlen_q is None else min(queries, call.max_seqlen_q)
        keys = keys if call.max_seqlen_k is None else min(keys, call.max_seqlen_k)
        # Self-attention over packed tokens passes one tensor as both lengths.
        aligned = call.cu_seqlens_q is call.cu_seqlens_k and not _is_indexed(call)
        yield _Group(sequences, queries, keys, *((0, 0) if aligned else (-queries, keys)))


def _groups_by_length(sequences: Sequences) -> Iterator[_Group]:
    """One group, unless padding would be most of a large call: then one for each power of two."""
    lengths = list(zip(sequences.q_len.tolist(), sequences.k_len.tolist(), strict=True))
    padded = len(lengths) * max(q for q, _ in lengths) * max(k for _, k in lengths)
    wasteful = padded > 2 * sum(q * k for q, k in lengths) + (1 << 16)
    members: dict[tuple[int, int], list[int]] = {}
    for b, (q, k) in enumerate(lengths):
        members.setdefault((q.bit_length(), k.bit_length()) if wasteful else (0, 0), []).append(b)
    for chosen in members.values():
        queries, keys = zip(*(lengths[b] for b in chosen), strict=True)
        shifts = [k - q for q, k in zip(queries, keys, strict=True)]
        part = Sequences(*(values[chosen] for values in sequences)) if wasteful else sequences
        yield _Group(part, max(queries), max(keys), min(shifts), max(shifts))


def _address(call: Call, row: Tensor, slot: Tensor) -> tuple[Tensor, ...]:
    """Indices into k and v, clamped into range: what they fetch for unused slots is discarded."""
    slot = slot.clamp(0, capacity(call) - 1)
    if call.k.dim() == 3:
        return (slot,)
    if call.page_table is None:
        return row.clamp(0, call.k.shape[0] - 1), slot
    pages, page_size = call.k.shape[:2]
    page = call.page_table[row.clamp(0, call.page_table.shape[0] - 1), slot // page_size]
    return page.long().clamp(0, pages - 1), slot % page_size


def _rotated(call: Call, x: Tensor, position: Tensor) -> Tensor:
    if call.rotary_cos is None or call.rotary_sin is None or call.rotary_cos.numel() == 0:
        return x
    position = position.clamp(0, call.rotary_cos.shape[0] - 1)
    rotated = rotate(x, call.rotary_cos[position], call.rotary_sin[position], call.rotary_interleaved)
    if x.dtype == FP8:
        rotated = rotated.clamp(-torch.finfo(FP8).max, torch.finfo(FP8).max)
    return rotated.to(x.dtype)


def _append(call: Call, sequences: Sequences) -> None:
    assert call.k_new is not None and call.v_new is not None
    count = call.k_new.shape[-3]
    if count == 0:
        return
    if call.cu_seqlens_new is None:
        token = torch.arange(call.batch * count, device=call.q.device)
        sequence, index = token // count, token % count
        keep = sequences.valid[sequence]
    else:
        sequence, index, inside = sequence_of_tokens(call.cu_seqlens_new, count)
        keep = sequences.valid[sequence] & inside
    address = _address(call, sequences.row[sequence], sequences.new_slot[sequence] + index)
    keys = _rotated(call, call.k_new.flatten(0, -3), sequences.rotary_start[sequence] + index)
    put_where(call.k, address, keys, keep)
    put_where(call.v, address, call.v_new.flatten(0, -3), keep)


def _key_bounds(call: Call, position: Tensor, k_len: Tensor) -> tuple[Tensor, Tensor]:
    """The first key that each position sees, and the one past its last."""
    begin, end = torch.zeros_like(position), k_len.expand_as(position)
    if call.left >= 0:
        begin = torch.maximum(begin, position - min(call.left, LONGEST))
    if call.right >= 0:
        end = torch.minimum(end, position + min(call.right, LONGEST) + 1)
    if call.chunk > 0:
        chunk = min(call.chunk, LONGEST)
        start = position // chunk * chunk
        begin, end = torch.maximum(begin, start), torch.minimum(end, start + chunk)
    return begin, end


def _host_bounds(call: Call, position: int, keys: int) -> range:
    """`_key_bounds` for one position that the host knows."""
    begin = 0 if call.left < 0 else max(0, position - call.left)
    end = keys if call.right < 0 else min(keys, position + call.right + 1)
    if call.chunk > 0:
        start = position // call.chunk * call.chunk
        begin, end = max(begin, start), min(end, start + call.chunk)
    return range(begin, end)


def _queries(call: Call, group: _Group, tokens: range, dtype: torch.dtype) -> Tensor:
    """A block's unscaled queries as (batch, kv_heads, group * tokens, dim), with qv behind q."""
    part = group.sequences
    token = _arange(tokens, call.q)
    index: tuple[slice | Tensor, ...] = (slice(None), slice(tokens.start, tokens.stop))
    if not group.dense:
        row = (part.q_start[:, None] + token).clamp(0, call.q.shape[-3] - 1)
        index = (row,) if call.q.dim() == 3 else (part.number[:, None], row)
    q = _rotated(call, call.q[index], part.rotary_start[:, None] + token * call.rotates_each_query).to(dtype)
    if call.qv is not None:
        q = torch.cat([q, call.qv[index].to(dtype)], -1)
    if not group.dense:  # padding may hold NaN, which would reach the gradients
        q = torch.where(spread(token < part.q_len[:, None], q), q, 0)
    return q.transpose(1, 2).unflatten(1, (call.k.shape[-2], -1)).flatten(2, 3)


def _keys_and_values(
    call: Call, group: _Group, keys: range, keep: Tensor | None, dtype: torch.dtype, clean_keys: bool
) -> tuple[Tensor, Tensor]:
    """A block's keys and values as (batch, kv_heads, keys, dim), with values behind keys for qv."""
    if group.dense:
        k, v = (cache[:, keys.start : keys.stop].to(dtype) for cache in (call.k, call.v))
    else:
        part = group.sequences
        address = _address(call, part.row[:, None], part.k_start[:, None] + _arange(keys, call.q))
        k, v = call.k[address].to(dtype), call.v[address].to(dtype)
    if keep is not None:  # unused slots may hold NaN, and a weight of zero would not remove it
        used = spread(keep.any(1), v)
        k, v = torch.where(used, k, 0) if clean_keys else k, torch.where(used, v, 0)
    return (k if call.qv is None else torch.cat([k, v], -1)).transpose(1, 2), v.transpose(1, 2)


def _sight(call: Call, group: _Group, tokens: range) -> tuple[Tensor, Tensor, Tensor, range, range]:
    """Each query's position and `_key_bounds`; then the keys that any may see, and those that all see."""
    part, token = group.sequences, _arange(tokens, call.q)
    position = token + (part.k_len - part.q_len)[:, None]
    begin, end = _key_bounds(call, position, part.k_len[:, None] * (token < part.q_len[:, None]))
    earliest = _host_bounds(call, tokens.start + group.least_shift, group.keys)
    latest = _host_bounds(call, tokens.stop - 1 + group.most_shift, group.keys)
    shared = range(latest.start, earliest.stop) if group.dense else range(0)
    return position, begin, end, range(earliest.start, latest.stop), shared


def _marked(call: Call, part: Sequences, out: Tensor) -> Tensor:
    """Off the CPU an out-of-range sequence could not raise; let it not pass for an answer."""
    return out if call.q.is_cpu else torch.where(spread(part.valid, out), out, math.nan)


def _attend_fused(call: Call, group: _Group, tokens: range) -> Tensor | None:
    """`_attend`'s output from one masked SDPA. None if that has no kernel, or would gather too many keys."""
    part, heads, kv_heads = group.sequences, call.q.shape[-2], call.k.shape[-2]
    _, begin, end, keys, _ = _sight(call, group, tokens)
    elements = len(part.number) * len(keys) * max(heads * len(tokens), 2 * kv_heads * call.q.shape[-1])
    if not 0 < elements <= _most_gathered(call) or not sdpa.takes_masks(call):
        return None
    key, dtype = _arange(keys, call.q), sdpa.working_dtype(call)
    keep = (key >= begin[..., None]) & (key < end[..., None])
    k, v = _keys_and_values(call, group, keys, keep, dtype, clean_keys=True)
    q = _queries(call, group, tokens, dtype)
    if not sdpa.can_mask(q, k):
        return None
    out = sdpa.masked(q, k, v, keep, call.score_scale)
    return _marked(call, part, out).transpose(1, 2)


def _attend(call: Call, group: _Group, tokens: range) -> tuple[Tensor, Tensor]:
    """One block of queries: fp32 (batch, tokens, heads, dim) and (batch, tokens, heads)."""
    part = group.sequences
    shape = (len(part.number), call.q.shape[-2], len(tokens))
    q = _queries(call, group, tokens, torch.float32) * call.score_scale
    for descale in (call.q_descale, call.k_descale):
        if descale is not None:
            q = q * spread(descale[part.number], q)
    position, begin, end, seen, shared = _sight(call, group, tokens)

    # A sink is a first key with no value.
    sink = q.new_full((*shape, 1), -math.inf)
    if call.sinks is not None:
        sink = call.sinks.float()[:, None, None].expand_as(sink)
    maximum = sink.detach()
    total = torch.exp(sink - _finite(maximum))
    weighted = q.new_zeros((*shape, call.v.shape[-1]))

    for first in seen[::_KEY_BLOCK]:
        keys = range(first, min(first + _KEY_BLOCK, seen.stop))
        key = _arange(keys, q)
        all_visible = shared.start <= keys.start and keys.stop <= shared.stop
        keep = None if all_visible else (key >= begin[..., None]) & (key < end[..., None])
        k, v = _keys_and_values(call, group, keys, keep, torch.float32, bool(needing_gradients(call)))

        scores = (q @ k.mT).view(*shape, len(keys))
        if call.softcap > 0:
            scores = torch.tanh(scores / call.softcap) * call.softcap
        if call.alibi_slopes is not None:
            slopes = call.alibi_slopes.expand(call.batch, -1)[part.number]
            scores = scores - spread(slopes, scores) * (position[..., None] - key).abs()[:, None]
        if keep is not None:
            scores = torch.where(keep[:, None], scores, -math.inf)

        raised = torch.maximum(maximum, scores.detach().amax(-1, keepdim=True))
        offset = _finite(raised)
        weights, decay = (scores - offset).exp_(), torch.exp(maximum - offset)
        total = total * decay + weights.sum(-1, keepdim=True)
        weighted = weighted * decay + (weights.reshape(*q.shape[:3], len(keys)) @ v).view_as(weighted)
        maximum = raised

    # The maximum is -inf wherever the total is 0, so the LSE is too.
    total = torch.where(total == 0, 1, total)
    out, lse = weighted / total, (maximum + total.log())[..., 0]
    if call.v_descale is not None:
        by_kv_head = out.unflatten(1, (call.k.shape[-2], -1))
        out = (by_kv_head * spread(call.v_descale[part.number], by_kv_head)).flatten(1, 2)
    return _marked(call, part, out).transpose(1, 2), lse.transpose(1, 2)


def _finite(maximum: Tensor) -> Tensor:
    """What to subtract from scores: 0 while a row has seen no key, which avoids inf - inf."""
    return torch.where(maximum == -math.inf, 0, maximum)
