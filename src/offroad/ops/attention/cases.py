"""Seeded attention calls over shapes, strides and feature mixes, for self-checks and tests."""

import math
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from offroad.ops._checks import FLOATS
from offroad.ops._selfcheck import Draws
from offroad.ops.attention.call import FP8, Call

DTYPES = (*FLOATS, FP8)


def sample(seed: int, dtype: torch.dtype | None = None) -> Call:
    """A valid call. Every slot that it must not read holds NaN, and every unused page number is junk."""
    draw = Draws(seed)
    dtype = dtype or draw.choice([torch.float32, *DTYPES])
    batch, kv_heads = draw.choice([1, 2, 3, 4]), draw.choice([1, 2, 3])
    heads = kv_heads * draw.choice([1, 1, 2, 3, 4, 7])
    dim = draw.choice([1, 8, 16, 19, 32, 48, 64, 80, 128])
    dim_v = dim if draw.chance(0.7) else draw.choice([5, 16, 24, 96])
    most_queries, most_keys = draw.choice([1, 1, 2, 5, 20, 70]), draw.choice([3, 12, 40, 150, 150, 1200])

    fields: dict[str, Any] = {"return_lse": draw.chance(0.6)}
    rows = _token_axes(draw, fields, "cu_seqlens_q", batch, most_queries)
    fields["q"] = draw.normal(*rows, heads, dim, dtype=dtype)
    q_room = _lengths(fields.get("cu_seqlens_q"), rows, batch)
    if draw.chance(0.15):
        fields["seqlens_q"] = draw.indices([draw.randint(0, room) for room in q_room])
    if dtype != FP8 and draw.chance(0.15):
        fields["qv"] = draw.normal(*rows, heads, dim_v, dtype=dtype)
    if draw.chance(0.5):
        fields["max_seqlen_q"] = max(q_room) + draw.choice([0, 5])
    _add_scoring(draw, fields, batch, heads, kv_heads)

    layout = draw.choice(["dense", "packed", "cached", "cached", "paged", "paged"])
    if layout in ("dense", "packed"):
        axes = _token_axes(draw, fields, "cu_seqlens_k", batch, most_keys, packed=layout == "packed")
        fields["k"], fields["v"] = (draw.normal(*axes, kv_heads, size, dtype=dtype) for size in (dim, dim_v))
        if layout == "packed" and draw.chance(0.3):
            room = _lengths(fields["cu_seqlens_k"], axes, batch)
            fields["seqlens_k"] = draw.indices([draw.randint(0, keys) for keys in room])
    else:
        _add_cache(draw, fields, batch, (kv_heads, dim, dim_v), most_keys, paged=layout == "paged")
    return Call(**fields)


def _token_axes(
    draw: Draws, fields: dict[str, Any], name: str, batch: int, most: int, packed: bool | None = None
) -> tuple[int, ...]:
    if not (draw.chance(0.35) if packed is None else packed):
        return batch, draw.randint((most + 1) // 2, most)
    edges = list(accumulate([draw.choice([0, 0, 0, 2]), *(draw.randint(0, most) for _ in range(batch))]))
    fields[name] = draw.indices(edges)
    return (edges[-1] + draw.choice([0, 0, 3]),)


def _lengths(cu_seqlens: Tensor | None, axes: tuple[int, ...], batch: int) -> list[int]:
    return [axes[-1]] * batch if cu_seqlens is None else cu_seqlens.diff().tolist()


def _add_scoring(draw: Draws, fields: dict[str, Any], batch: int, heads: int, kv_heads: int) -> None:
    fields["left"] = draw.choice([-1, -1, -1, 0, 3, 37, 700])
    fields["right"] = draw.choice([-1, -1, 0, 0, 0, 2, 50])
    fields["chunk"] = draw.choice([0, 0, 0, 0, 0, 1, 6, 100])
    fields["softcap"] = draw.choice([0.0, 0.0, 0.0, 1.5, 50.0])
    fields["scale"] = draw.choice([None, None, 0.11])
    if draw.chance(0.25):
        fields["alibi_slopes"] = draw.normal(*draw.choice([[heads], [batch, heads]]), scale=0.05).abs_()
    if draw.chance(0.25):
        fields["sinks"] = draw.normal(heads, dtype=draw.choice(FLOATS), scale=2)
    if fields["q"].dtype == FP8:
        for name in ("q_descale", "k_descale", "v_descale"):
            if draw.chance(0.8):
                fields[name] = draw.normal(batch, kv_heads, scale=0.2).add_(1)


def _add_cache(
    draw: Draws, fields: dict[str, Any], batch: int, head: tuple[int, int, int], most_keys: int, paged: bool
) -> None:
    kv_heads, dim, dim_v = head
    dtype = fields["q"].dtype
    held = [draw.randint(0, most_keys) for _ in range(batch)]
    added = [0] * batch
    fields["seqlens_k"] = draw.indices(held)
    if draw.chance(0.65):
        axes = _token_axes(draw, fields, "cu_seqlens_new", batch, draw.choice([1, 1, 4, 70]))
        added = _lengths(fields.get("cu_seqlens_new"), axes, batch)
        fields["k_new"], fields["v_new"] = (
            draw.normal(*axes, kv_heads, d, dtype=dtype) for d in (dim, dim_v)
        )
        if dim > 1 and draw.chance(0.4):
            angles = draw.normal(most_keys + 80, draw.randint(1, dim // 2), scale=3)
            fields["rotary_cos"], fields["rotary_sin"] = angles.cos().to(dtype), angles.sin().to(dtype)
            fields["rotary_interleaved"] = draw.chance(0.5)
            if draw.chance(0.3):
                fields["rotary_offsets"] = draw.indices([draw.randint(0, most_keys) for _ in range(batch)])
    pads = [0] * batch
    if draw.chance(0.25):
        pads = [draw.randint(0, keys) for keys in held]
        fields["leftpad_k"] = draw.indices(pads)
    ends = [keys + new for keys, new in zip(held, added, strict=True)]
    if draw.chance(0.3):
        fields["max_seqlen_k"] = max(ends)

    rows, row_count = list(range(batch)), batch + (0 if paged else draw.choice([0, 0, 2]))
    if draw.chance(0.3):
        row_count = batch + 2
        rows = draw.sample(range(row_count), batch)
        fields["cache_rows"] = draw.indices(rows)
    # An unpaged cache is one page a row.
    size = draw.choice([1, 3, 16, 256]) if paged else max(ends) + draw.choice([0, 1, 9])
    table = [[row] for row in range(row_count)]
    pages = row_count
    if paged:
        needed = [math.ceil(end / size) for end in ends]
        pages = sum(needed) + 1
        free = draw.sample(range(pages), pages)
        table = [[draw.choice([-1, 1 << 20]) for _ in range(max(needed) + 1)] for _ in range(row_count)]
        for row, count in zip(rows, needed, strict=True):
            table[row][:count] = [free.pop() for _ in range(count)]
        fields["page_table"] = draw.indices(table)

    live = torch.zeros(pages * size, dtype=torch.bool, device="cpu")
    for row, pad, keys in zip(rows, pads, held, strict=True):
        live[[table[row][slot // size] * size + slot % size for slot in range(pad, keys)]] = True
    for name, width in (("k", dim), ("v", dim_v)):
        values = torch.where(
            live.view(pages, size, 1, 1), draw.normal(pages, size, kv_heads, width), math.nan
        )
        fields[name] = draw.relaid(values.to(dtype))
