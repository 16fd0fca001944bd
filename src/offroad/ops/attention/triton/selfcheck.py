"""The calls that the Triton kernels must get right on a device before they are used there."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch

from offroad.ops._selfcheck import Draws, mismatch
from offroad.ops.attention import _op, reference, triton
from offroad.ops.attention.call import Call

_HEADS, _KV_HEADS, _PAGE, _PAGES = 8, 2, 16, 40


def calls(dtype: torch.dtype, dim: int, dim_v: int) -> dict[str, Call]:
    """Between them they use every feature, and the smallest and the largest tiles."""
    draw = Draws(0)
    draw.plain = True

    def tokens(*axes: int, queries: bool = False, names: tuple[str, str] = ("k", "v")) -> dict[str, Any]:
        k, v = (draw.normal(*axes, _KV_HEADS, size, dtype=dtype) for size in (dim, dim_v))
        return dict(zip(names, (k, v), strict=True)) | (
            {"q": draw.normal(*axes, _HEADS, dim, dtype=dtype)} if queries else {}
        )

    angles, edges, new = draw.normal(_PAGE * _PAGES, dim // 2), draw.indices([0, 3, 150]), ("k_new", "v_new")
    table = draw.indices(draw.sample(range(2 * _PAGES), 2 * _PAGES)).view(2, _PAGES)
    return {
        "paged decode": Call(
            **tokens(2, 1, queries=True, names=new), **tokens(2 * _PAGES, _PAGE), page_table=table,
            seqlens_k=draw.indices([600, 7]), rotary_cos=angles.cos().to(dtype), rotary_sin=angles.sin().to(dtype),
            sinks=draw.normal(_HEADS), right=0, return_lse=True,
        ),
        "cached decode": Call(
            **tokens(2, 3, queries=True, names=new), **tokens(2, 100), seqlens_k=draw.indices([0, 90]),
            alibi_slopes=draw.normal(_HEADS, scale=0.05).abs(), right=0,
        ),
        "packed prefill": Call(
            **tokens(150, queries=True), cu_seqlens_q=edges, cu_seqlens_k=edges, left=100, right=0, softcap=20.0,
            return_lse=True,
        ),
    }  # fmt: skip


def steps(
    device: torch.device, dtype: torch.dtype, head_sizes: tuple[int, ...]
) -> Iterator[tuple[str, Callable[[], str | None]]]:
    for name, call in calls(dtype, *head_sizes).items():
        yield name, partial(_fault, call, device)


def _fault(call: Call, device: torch.device) -> str | None:
    difference = mismatch(_op, triton.launch, reference.run, call, device)
    return difference and f"gave wrong numbers ({difference})"
