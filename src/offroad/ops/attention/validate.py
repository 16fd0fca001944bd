"""The rules for an attention call. csrc/attention/bind.cpp holds the same ones, without the words."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from offroad.ops._checks import FLOATS, Checks
from offroad.ops.attention.call import FP8, LONGEST, Call

_CUMULATIVE = ("cu_seqlens_q", "cu_seqlens_k", "cu_seqlens_new")
_PER_SEQUENCE = ("seqlens_q", "seqlens_k", "leftpad_k", "cache_rows", "rotary_offsets")
_DESCALES = ("q_descale", "k_descale", "v_descale")


def check_shapes(call: Call) -> None:
    check = Checks(call)
    check.tensors()
    _check_combination(check)
    check.dtype("q", (*FLOATS, FP8))
    for field in ("k", "v", "qv", "k_new", "v_new", "rotary_cos", "rotary_sin"):
        check.dtype(field, [call.q.dtype], like="q")
    for field in (*_CUMULATIVE, *_PER_SEQUENCE, "page_table"):
        check.dtype(field, [torch.int32])
    for field in ("alibi_slopes", *_DESCALES):
        check.dtype(field, [torch.float32])
    check.dtype("sinks", FLOATS)

    check.shape("cu_seqlens_q", ["batch + 1"])
    check.shape("q", [*(["batch"] if call.cu_seqlens_q is None else []), "tokens", "heads", "dim"])
    batch, heads, dim = call.batch, call.q.shape[-2], call.q.shape[-1]
    check.that(batch >= 0, "{cu_seqlens_q} is empty")
    for field in _CUMULATIVE:
        check.shape(field, [batch + 1])
    for field in _PER_SEQUENCE:
        check.shape(field, [batch])
    _check_keys(check, call)

    kv_heads, dim_v = call.k.shape[-2], call.v.shape[-1]
    if heads == 0 or kv_heads == 0 or heads % kv_heads:
        check.fail(f"{{q}} has {heads} heads, which must be a multiple of the {kv_heads} heads of {{k}}")
    check.that(dim_v > 0 and (dim > 0 or call.qv is not None), "{q} and {v} must have a head size above 0")
    check.shape("qv", [*call.q.shape[:-1], dim_v])
    if call.k_new is not None:
        check.shape("k_new", [*([batch] if call.cu_seqlens_new is None else []), "tokens", kv_heads, dim])
        check.shape("v_new", [*call.k_new.shape[:-1], dim_v])
        check.writable("k")
        check.writable("v")
    if call.rotary_cos is not None:
        check.shape("rotary_cos", ["positions", "pairs"])
        check.shape("rotary_sin", call.rotary_cos.shape)
        if 2 * call.rotary_cos.shape[1] > dim:
            check.fail(f"{{rotary_cos}} rotates {2 * call.rotary_cos.shape[1]} dims, but a head has {dim}")
    check.shape("alibi_slopes", [heads], [batch, heads])
    check.shape("sinks", [heads])
    for field in _DESCALES:
        check.shape(field, [batch, kv_heads])
    _check_numbers(check, call)


def _check_combination(check: Checks) -> None:
    call = check.call
    check.needs("k_new", "v_new", "seqlens_k")
    for field in ("v_new", "cu_seqlens_new", "rotary_cos"):
        check.needs(field, "k_new")
    check.needs("rotary_cos", "rotary_sin")
    check.needs("rotary_sin", "rotary_cos")
    check.needs("rotary_offsets", "rotary_cos")
    if call.cu_seqlens_k is not None:
        check.that(call.cache_rows is None, "{cache_rows} cannot be combined with {cu_seqlens_k}")
        check.that(call.k_new is None, "{k_new} cannot be combined with {cu_seqlens_k}")
    if call.q.dtype == FP8:
        check.that(call.qv is None, "{qv} is not supported with fp8 inputs")
    else:
        for field in _DESCALES:
            check.that(getattr(call, field) is None, f"{{{field}}} applies to fp8 inputs only")


def _check_keys(check: Checks, call: Call) -> None:
    batch, head = call.batch, ["heads", call.q.shape[-1]]
    if call.page_table is not None:
        check.shape("k", ["pages", "page size", *head])
        check.that(call.k.shape[1] > 0, "the pages of {k} are empty")
        check.shape("page_table", [batch if call.cache_rows is None else "rows", "pages"])
    elif call.cu_seqlens_k is not None:
        check.shape("k", ["tokens", *head])
    elif call.cache_rows is None and call.seqlens_k is None:
        check.shape("k", [batch, "tokens", *head])
    else:
        check.shape("k", ["rows", "tokens", *head])
        if call.cache_rows is None and call.k.shape[0] < batch:
            check.fail(f"{{k}} has {call.k.shape[0]} rows, too few for a batch of {batch}")
    check.shape("v", [*call.k.shape[:-1], "dim"])


def _check_numbers(check: Checks, call: Call) -> None:
    check.that(call.scale is None or math.isfinite(call.scale), "{scale} must be finite")
    check.that(0 <= call.softcap < math.inf, "{softcap} must be finite, and 0 or more")
    for field in ("chunk", "max_seqlen_q", "max_seqlen_k"):
        value = getattr(call, field)
        check.that(value is None or value >= 0, f"{{{field}}} is negative")


class Sequences(NamedTuple):
    """Where each sequence's tokens lie: int64 tensors of shape (batch,)."""

    number: Tensor
    q_start: Tensor
    q_len: Tensor
    row: Tensor  # of the cache, or of the page table
    k_start: Tensor  # key j is in slot k_start + j
    k_len: Tensor  # with the appended keys
    new_slot: Tensor
    rotary_start: Tensor
    valid: Tensor  # bool: False where a value is out of range, which on the CPU has raised instead


def capacity(call: Call) -> int:
    """The most keys that a sequence can have, by shapes alone."""
    return call.k.shape[-3] * (1 if call.page_table is None else call.page_table.shape[1])


def locate(call: Call) -> Sequences:
    """Check the values of the index tensors, and work out where the tokens are."""
    check = Checks(call)
    number = torch.arange(call.batch, device=call.q.device)
    zero = torch.zeros_like(number)

    def given(field: str, most: Tensor | int, why: str, absent: Tensor) -> Tensor:
        values = getattr(call, field)
        if values is None:
            return absent
        check.between(field, values.long(), most, why)
        return values.long()

    def spans(field: str, total: int) -> tuple[Tensor, Tensor]:
        return (zero, zero + total) if getattr(call, field) is None else check.spans(field, total)

    q_start, q_room = spans("cu_seqlens_q", call.q.shape[-3])
    q_len = given("seqlens_q", q_room, "the tokens of that sequence", q_room)
    new_len = zero if call.k_new is None else spans("cu_seqlens_new", call.k_new.shape[-3])[1]

    rows = "k" if call.page_table is None else "page_table"
    row = given("cache_rows", getattr(call, rows).shape[0] - 1, f"the last row of {{{rows}}}", number)
    paged_spans = call.page_table is not None and call.cu_seqlens_k is not None
    k_first, k_held = spans("cu_seqlens_k", 2**31 - 1 if paged_spans else capacity(call))
    room = k_held if call.k.dim() == 3 else zero + capacity(call)
    why = "the room in {k}" + ("" if call.k_new is None else ", less the new tokens")
    new_slot = given("seqlens_k", room - new_len, why, k_held)
    end = new_slot + new_len
    if paged_spans:
        check.each(
            end <= room, lambda i: f"{{cu_seqlens_k}} gives sequence {i} more keys than {{page_table}} maps"
        )
    leftpad = given("leftpad_k", end, "the length of that sequence", zero)
    _check_longest(check, "max_seqlen_q", q_len)
    _check_longest(check, "max_seqlen_k", end - leftpad)

    rotary_start = new_slot if call.rotary_offsets is None else call.rotary_offsets.long()
    if call.rotary_cos is not None:
        needed = torch.maximum(new_len, q_len if call.rotates_each_query else q_len.clamp(max=1))
        source = "seqlens_k" if call.rotary_offsets is None else "rotary_offsets"
        why = "the positions in {rotary_cos}, less the new tokens"
        check.between(source, rotary_start, call.rotary_cos.shape[0] - needed, why)
    if call.page_table is not None and call.page_table.numel() > 0:
        _check_pages(check, call.page_table, row, torch.minimum(leftpad, new_slot), end)

    valid = zero == 0 if check.valid is None else check.valid
    k_start = leftpad + k_first if call.k.dim() == 3 else leftpad
    q_len = torch.minimum(q_len, q_room)
    return Sequences(
        number, q_start, q_len, row, k_start, (end - leftpad) * valid, new_slot, rotary_start, valid
    )


def _check_longest(check: Checks, field: str, lengths: Tensor) -> None:
    bound = getattr(check.call, field)
    if bound is None or bound > LONGEST:
        check.each(lengths <= LONGEST, lambda i: f"sequence {i} is past the limit of {LONGEST} tokens")
    else:
        check.each(
            lengths <= bound, lambda i: f"{{{field}}} = {bound}, but sequence {i} has {int(lengths[i])}"
        )


def _check_pages(check: Checks, table: Tensor, row: Tensor, first: Tensor, end: Tensor) -> None:
    """Only the entries that map slots from `first` to `end` are checked: the rest may be junk."""
    pages, page_size = check.call.k.shape[:2]
    entries = table[row.clamp(0, table.shape[0] - 1)]
    slot = torch.arange(table.shape[1], device=table.device) * page_size
    used = (slot + page_size > first[:, None]) & (slot < end[:, None]) & (first < end)[:, None]
    bad = used & ((entries < 0) | (entries >= pages))

    def message(i: int) -> str:
        column = bad[i].tolist().index(True)
        entry = f"{{page_table}}[{int(row[i])}, {column}] = {int(entries[i, column])}"
        return f"{entry} is out of range: {{k}} has {pages} pages"

    check.each(~bad.any(1), message)
