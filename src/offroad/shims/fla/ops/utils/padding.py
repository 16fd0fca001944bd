"""Dropping the padding of a batch, and putting it back."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from offroad.shims.fla.ops.utils.index import prepare_cu_seqlens_from_mask
from offroad.shims.flash_attn.bert_padding import index_first_axis, index_put_first_axis, pad_input

__all__ = ["get_unpad_data", "index_first_axis", "index_put_first_axis", "pad_input", "unpad_input"]


def get_unpad_data(attention_mask: Tensor) -> tuple[Tensor, Tensor, int]:
    edges = prepare_cu_seqlens_from_mask(attention_mask)
    return attention_mask.flatten().nonzero()[:, 0], edges, int(edges.diff().max())


def unpad_input(
    q: Any, states: Sequence[Tensor], attention_mask: Tensor, q_len: int, keepdim: bool = False
) -> tuple[Any, ...]:
    """Packs attention's inputs. Returns q, the states, q's places, and the edges and longest lengths of both."""
    kept, edges, longest = for_q = get_unpad_data(attention_mask)
    if q_len != states[0].shape[1]:
        if q_len != 1:
            raise NotImplementedError("q must have one token, or as many as the states")
        rows = torch.arange(len(states[0]) + 1, dtype=torch.int32, device=kept.device)
        for_q = rows[:-1], rows, 1

    def packed(x: Tensor, places: Tensor) -> Tensor:
        return x.flatten(0, 1)[places[None] if keepdim else places]

    q = packed(q, for_q[0]) if isinstance(q, Tensor) else tuple(packed(x, for_q[0]) for x in q)
    return q, tuple(packed(x, kept) for x in states), for_q[0], (for_q[1], edges), (for_q[2], longest)
