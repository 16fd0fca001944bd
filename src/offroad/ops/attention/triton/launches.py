"""Turns a call into kernel launches, from its shapes alone."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from offroad.ops.attention.call import LONGEST, Call
from offroad.ops.attention.triton import kernels
from offroad.ops.attention.validate import capacity

_MOST_SPLITS = 16
_MOST_SPLIT_ROWS = 64  # with more rows for each KV head, blocks of queries keep the device busy
_MOST_PART_ELEMENTS = 1 << 26
_APPENDED_AT_ONCE = 16


class Launch(NamedTuple):
    kernel: Any
    programs: int
    arguments: dict[str, Any]


class Tiles(NamedTuple):
    rows: int
    keys: int
    stages: int
    warps: int


def _ceiling(count: int, unit: int) -> int:
    return -(-count // unit)


def _padded(size: int) -> int:
    """A power of two that a matrix product takes."""
    return max(16, 1 << (size - 1).bit_length())


def tiles(rows: int, dim: int, dim_v: int, itemsize: int, shared_memory: int) -> Tiles:
    """The largest that fit the registers, and by a cautious count the shared memory."""
    block_rows = min(_padded(rows), 128 if max(dim, dim_v) * itemsize <= 256 else 64 if itemsize == 2 else 32)
    keys, stages = 64 if itemsize == 2 else 32, 2
    if shared_memory <= 1 << 16:  # older cards multiply in fp32, and have no asynchronous loads to stage
        itemsize, stages = 4, 1
    while itemsize * (block_rows * (dim + keys) + stages * keys * (dim + dim_v)) > shared_memory:
        if block_rows > keys:
            block_rows //= 2
        elif keys > 16:
            keys //= 2
        else:
            break
    return Tiles(block_rows, keys, stages, 8 if block_rows * dim_v >= 128 * 128 else 4)


def _tokens(name: str, tensor: Tensor | None) -> dict[str, Any]:
    assert tensor is not None
    return {name: tensor, f"{name}_strides": (0, *tensor.stride())[-4:]}


def _dense(tensor: Tensor | None) -> Tensor | None:
    return None if tensor is None else tensor.contiguous()


def plan(call: Call, shared_memory: int, interpreted: bool) -> tuple[list[Launch], Tensor, Tensor | None]:
    """The launches, and what they fill: the output, and the LSE as (..., tokens, heads)."""
    q, batch, kv_heads = call.q, call.batch, call.k.shape[-2]
    *axes, heads, dim = q.shape
    dim_v, group, out_rows = call.v.shape[-1], heads // kv_heads, math.prod(axes)
    most_q = min(axes[-1], LONGEST if call.max_seqlen_q is None else call.max_seqlen_q)
    most_k = min(capacity(call), LONGEST, LONGEST if call.max_seqlen_k is None else call.max_seqlen_k)

    out = q.new_empty((*axes, heads, dim_v))
    lse = q.new_empty((*axes, heads), dtype=torch.float32) if call.return_lse else None
    if (
        call.cu_seqlens_q is not None or call.seqlens_q is not None or most_q < axes[-1]
    ):  # some rows have no program
        out.zero_()
        if lse is not None:
            lse.fill_(-math.inf)

    table = call.page_table
    pairs = 0 if call.rotary_cos is None else call.rotary_cos.shape[1]
    sequences = q.new_empty((batch, kernels.COLUMNS.value), dtype=torch.int32)
    paging = {
        "plan": sequences,
        "table": table,
        "table_strides": (0, 0) if table is None else table.stride(),
        "PAGE": 0 if table is None else call.k.shape[1],
    }
    caches = paging | _tokens("k", call.k) | _tokens("v", call.v) | {
        "cos": _dense(call.rotary_cos) if pairs else None, "sin": _dense(call.rotary_sin) if pairs else None,
        "KV_HEADS": kv_heads, "DIM": dim, "DIM_V": dim_v, "BLOCK_D": _padded(dim), "BLOCK_DV": _padded(dim_v),
        "PAIRS": pairs, "INTERLEAVED": pairs > 0 and call.rotary_interleaved, "INTERPRETED": interpreted,
    }  # fmt: skip
    launches = [_locate(call, paging, most_q, most_k)]
    if call.k_new is not None:
        blocks = _ceiling(call.k_new.shape[-3] * kv_heads, _APPENDED_AT_ONCE)
        new = _tokens("k_new", call.k_new) | _tokens("v_new", call.v_new)
        launches.append(
            Launch(
                kernels.append,
                batch * blocks,
                caches | new | {"blocks": blocks, "BLOCK_M": _APPENDED_AT_ONCE},
            )
        )

    splits = max(1, min(_ceiling(most_k, kernels.SPLIT_KEYS.value), _MOST_SPLITS))
    if most_q * group > _MOST_SPLIT_ROWS or splits * out.numel() > _MOST_PART_ELEMENTS:
        splits = 1
    parts, part_lses = out, lse
    if splits > 1:
        parts = q.new_empty((splits, out_rows, heads, dim_v), dtype=torch.float32)
        part_lses = q.new_empty((splits, out_rows, heads), dtype=torch.float32)

    tile = tiles(most_q * group, _padded(dim), _padded(dim_v), q.element_size(), shared_memory)
    blocks, slopes = _ceiling(most_q * group, tile.rows), call.alibi_slopes
    rows = {"out_rows": out_rows, "batch_rows": 0 if q.dim() == 3 else axes[-1], "splits": splits}
    attending = caches | rows | _tokens("q", q) | {
        "slopes": slopes, "slope_strides": (0, 0) if slopes is None else (0, *slopes.stride())[-2:],
        "sinks": _dense(call.sinks), "out": parts, "lse": part_lses, "scale": float(call.score_scale),
        "softcap": float(call.softcap), "CAPPED": call.softcap > 0, "blocks": blocks, "GROUP": group,
        **{name: max(-1, min(getattr(call, name), LONGEST)) for name in ("left", "right", "chunk")},
        "BLOCK_M": tile.rows, "BLOCK_N": tile.keys, "ROTATES_EACH": int(pairs > 0 and call.rotates_each_query),
        "num_stages": tile.stages, "num_warps": tile.warps,
    }  # fmt: skip
    launches.append(Launch(kernels.attend, batch * kv_heads * splits * blocks, attending))
    if splits > 1:
        combining = rows | {
            "plan": sequences, "parts": parts, "part_lses": part_lses, "out": out, "lse": lse, "most_q": most_q,
            "HEADS": heads, "DIM_V": dim_v, "BLOCK_DV": _padded(dim_v), "BLOCK_S": _MOST_SPLITS,
            "INTERPRETED": interpreted,
        }  # fmt: skip
        launches.append(Launch(kernels.combine, batch * most_q * heads, combining))
    for launch in launches:
        launch.arguments["enable_fp_fusion"] = True  # Triton's default is changing, and it warns
    return [launch for launch in launches if launch.programs], out, lse


def _locate(call: Call, paging: dict[str, Any], most_q: int, most_k: int) -> Launch:
    indices = (
        "cu_seqlens_q", "seqlens_q", "cu_seqlens_k", "seqlens_k", "leftpad_k", "cache_rows", "cu_seqlens_new",
        "rotary_offsets",
    )  # fmt: skip
    arguments = paging | {name: _dense(getattr(call, name)) for name in indices} | {
        "q_tokens": call.q.shape[-3], "new_tokens": 0 if call.k_new is None else call.k_new.shape[-3],
        "capacity": min(capacity(call), 2**31 - 1), "pages": call.k.shape[0], "most_q": most_q, "most_k": most_k,
        "rows": (call.k if call.page_table is None else call.page_table).shape[0],
        "positions": 0 if call.rotary_cos is None else call.rotary_cos.shape[0],
        "ROTARY": call.rotary_cos is not None, "ROTATES_EACH": call.rotates_each_query,
    }  # fmt: skip
    return Launch(kernels.locate, call.batch, arguments)
