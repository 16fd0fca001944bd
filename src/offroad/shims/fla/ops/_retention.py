"""Linear attention whose decays are fixed by the head: retention, and lightning attention."""

from typing import Any

import torch
from torch import Tensor

from offroad.shims._conv import check_rank
from offroad.shims.fla.ops._gla import fused_recurrent_simple_gla, parallel_simple_gla

Results = tuple[Tensor, Tensor | None]


def _head_numbers(q: Tensor) -> Tensor:
    check_rank("q", q, 4, "batch, tokens, heads, dim")
    return torch.arange(q.shape[2], dtype=torch.float32, device=q.device)


def _retained(q: Tensor) -> Tensor:
    return (1 - (-5 - _head_numbers(q)).exp2()).log()


def fused_recurrent_retention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    reverse: bool = False,
    state_v_first: bool = False,
    cu_seqlens: Tensor | None = None,
    out: Tensor | None = None,
    **kwargs: Any,
) -> Results:
    return fused_recurrent_simple_gla(
        q, k, v, None, _retained(q), scale, initial_state, output_final_state, reverse, state_v_first, cu_seqlens,
        out, **kwargs,
    )  # fmt: skip


def chunk_retention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    cu_seqlens: Tensor | None = None,
    **kwargs: Any,
) -> Results:
    return fused_recurrent_retention(
        q, k, v, scale, initial_state, output_final_state, cu_seqlens=cu_seqlens, **kwargs
    )


fused_chunk_retention = chunk_retention


def parallel_retention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    scale: float | None = None,
    output_attentions: bool = False,
    cu_seqlens: Tensor | None = None,
    **kwargs: Any,
) -> Results:
    return parallel_simple_gla(
        q, k, v, _retained(q).expand(q.shape[:3]), scale, output_attentions, cu_seqlens, **kwargs
    )


def fused_recurrent_lightning_attn(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    layer_idx: int,
    num_layers: int,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    reverse: bool = False,
    cu_seqlens: Tensor | None = None,
    out: Tensor | None = None,
    **kwargs: Any,
) -> Results:
    decays = _head_numbers(q) * (8 / q.shape[2] * (layer_idx / num_layers - 1))
    return fused_recurrent_simple_gla(
        q, k, v, None, decays, scale, initial_state, output_final_state, reverse, cu_seqlens=cu_seqlens, out=out,
        **kwargs,
    )  # fmt: skip


def chunk_lightning_attn(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    layer_idx: int,
    num_layers: int,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    cu_seqlens: Tensor | None = None,
    **kwargs: Any,
) -> Results:
    return fused_recurrent_lightning_attn(
        q, k, v, layer_idx, num_layers, scale, initial_state, output_final_state, False, cu_seqlens, **kwargs
    )
