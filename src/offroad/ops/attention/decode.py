"""A few queries for each sequence, in as few operators as can be: on a device, launches are what a decode costs.

The rules are those of `validate.locate`. A sequence that breaks one writes nothing and gives NaN.
"""

import math

import torch
from torch import Tensor

from offroad.ops._indexing import spread
from offroad.ops.attention import sdpa
from offroad.ops.attention.call import LONGEST, Call
from offroad.ops.attention.validate import capacity
from offroad.ops.rotary.portable import rotate

MOST_QUERIES = 16


def reach(call: Call) -> int:
    """The most keys that a sequence can have, by what the host knows."""
    return capacity(call) if call.max_seqlen_k is None else min(capacity(call), call.max_seqlen_k)


def _new_tokens(call: Call) -> int:
    return 0 if call.k_new is None else call.k_new.shape[1]


def takes(call: Call, most_elements: int) -> bool:
    """For a call that SDPA computes."""
    ragged = (call.seqlens_q, call.cu_seqlens_k, call.cu_seqlens_new, call.leftpad_k)
    if any(indices is not None for indices in ragged) or call.chunk or call.right > 0:
        return False
    is_packed = call.cu_seqlens_q is not None
    if is_packed and (call.max_seqlen_q != 1 or call.k_new is not None):
        return False
    batch, queries, (heads, dim) = call.batch, 1 if is_packed else call.q.shape[1], call.q.shape[-2:]
    keys, new = reach(call), _new_tokens(call)
    if call.rotary_cos is not None and not (
        queries == new <= call.rotary_cos.shape[0] and (queries == 1 or call.rotates_each_query)
    ):
        return False
    return (
        queries <= min(MOST_QUERIES, LONGEST if call.max_seqlen_q is None else call.max_seqlen_q)
        and (new <= keys if call.seqlens_k is not None else keys == capacity(call))
        and all(x is None or x.numel() > 0 for x in (call.q, call.k, call.page_table, call.rotary_cos))
        and 0 < batch * keys * max(heads * queries, 2 * call.k.shape[2] * dim) <= most_elements
        and sdpa.takes_masks(call)
    )


class _Faults:
    """Which sequences have a value that is out of range, as (batch, 1). None while none can have."""

    found: Tensor | None = None

    def add(self, found: Tensor) -> None:
        self.found = found if self.found is None else self.found | found

    def within(self, values: Tensor, most: int) -> Tensor:
        """A column of the values, brought into range."""
        clamped = values.long()[:, None].clamp(0, most)
        self.add(clamped != values[:, None])
        return clamped


def run(call: Call) -> Tensor:
    faults = _Faults()
    if call.cu_seqlens_q is None:
        return _attend(call, faults)
    # Each sequence has one packed query, or none. A last row of the output takes the results of those with none.
    tokens, edges = call.q.shape[0], call.cu_seqlens_q
    start = edges[:-1, None]
    length, row = edges[1:, None] - start, start.long().clamp(0, tokens - 1)
    faults.add(length > 1)
    is_idle = (length < 1) | (row != start)
    attended = _attend(call._replace(q=call.q[row], cu_seqlens_q=None), faults)
    out = attended.new_zeros((tokens + 1, *attended.shape[2:]))
    out[row.masked_fill(is_idle, tokens)] = attended
    return out[:-1]


def _attend(call: Call, faults: _Faults) -> Tensor:
    q, keys, new = call.q, reach(call), _new_tokens(call)
    last_start = LONGEST if call.rotary_cos is None else call.rotary_cos.shape[0] - new
    if call.seqlens_k is None:
        held = q.new_full((call.batch, 1), keys, dtype=torch.int64)
    else:
        most = min(keys - new, last_start if call.rotary_offsets is None else LONGEST)
        held = faults.within(call.seqlens_k, most)
    end = held + new if new else held
    key = torch.arange(keys, device=q.device)
    start = None if call.rotary_offsets is None else faults.within(call.rotary_offsets, last_start)
    pages = _pages(call, faults, key, end)

    if new:
        assert call.k_new is not None and faults.found is not None
        k_new, slot = call.k_new, _counted(held, new)
        if call.rotary_cos is not None and call.rotary_sin is not None:
            at, both = slot if start is None else _counted(start, new), torch.cat([q, k_new], 2)
            both = rotate(both, call.rotary_cos[at], call.rotary_sin[at], call.rotary_interleaved)
            q, k_new = both.to(q.dtype).split_with_sizes([q.shape[2], k_new.shape[2]], 2)
        _append(call, k_new, pages, slot, faults.found)

    keep = _visible(call, key, end)
    # Unused slots may hold NaN, and a weight of zero would not remove it.
    unused = spread(~(keep[:, 0] if keep.shape[1] == 1 else keep.any(1)), call.k)
    k, v = (
        cache[: call.batch, :keys].masked_fill(unused, 0)
        if pages is None
        else cache[:, :keys][pages].flatten(1, 2)[:, :keys].masked_fill_(unused, 0)
        for cache in (call.k, call.v)
    )
    by_head = q.transpose(1, 2).unflatten(1, (k.shape[2], -1)).flatten(2, 3)
    all_see = new >= q.shape[1] or (call.seqlens_k is None and keys >= q.shape[1])
    keep = keep.expand(-1, q.shape[1], -1)
    out = sdpa.masked(by_head, k.transpose(1, 2), v.transpose(1, 2), keep, call.score_scale, all_see)
    out = out.transpose(1, 2)
    return (
        out if faults.found is None else out.masked_fill(spread(faults.found, out), math.nan)
    ).contiguous()


def _counted(first: Tensor, count: int) -> Tensor:
    return first if count == 1 else first + torch.arange(count, device=first.device)


def _pages(call: Call, faults: _Faults, key: Tensor, end: Tensor) -> Tensor | None:
    """Each sequence's pages, all in range. An unpaged cache has one to a row, and None if they are in order."""
    rows = call.k if call.page_table is None else call.page_table
    row = None if call.cache_rows is None else faults.within(call.cache_rows, rows.shape[0] - 1)
    if call.page_table is None:
        return row
    first_slots = key[:: call.k.shape[1]]
    entries = call.page_table[:, : len(first_slots)]
    entries = (entries if row is None else entries[row[:, 0]]).long()
    pages = entries.clamp(0, call.k.shape[0] - 1)
    faults.add(((pages != entries) & (first_slots < end)).any(1, keepdim=True))
    return pages


def _append(call: Call, k_new: Tensor, pages: Tensor | None, slot: Tensor, is_bad: Tensor) -> None:
    """A bad sequence writes back what is there. Where that could race with a good one's write, it repeats one."""
    assert call.v_new is not None
    v_new, page = call.v_new, torch.arange(call.batch, device=slot.device)[:, None]
    if pages is not None:
        number, page, size = page, pages, call.k.shape[1]
        if call.page_table is not None:
            page, slot = pages.gather(1, slot // size), slot % size
        if call.batch > 1:
            source = torch.where(is_bad, is_bad.int().argmin(), number)[:, 0]
            page, slot, is_bad, k_new, v_new = (x[source] for x in (page, slot, is_bad, k_new, v_new))
    for cache, values in ((call.k, k_new), (call.v, v_new)):
        cache[page, slot] = torch.where(spread(is_bad, values), cache[page, slot], values)


def _visible(call: Call, key: Tensor, end: Tensor) -> Tensor:
    """The keys that each query sees, as (batch, queries, keys), or (batch, 1, keys) if all see the same."""
    queries, end = call.q.shape[1], end[..., None]
    has_window = 0 <= call.left < len(key)
    past_own = end
    if queries > 1 and (call.right == 0 or has_window):
        past_own = end + torch.arange(1 - queries, 1, device=key.device)[:, None]
    keep = key < (past_own if call.right == 0 else end)
    return keep & (key >= past_own - (call.left + 1)) if has_window else keep
