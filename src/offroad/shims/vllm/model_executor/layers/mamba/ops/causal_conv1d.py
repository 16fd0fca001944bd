"""vLLM's causal conv1d, on a pool of states whose first columns are the history."""

from typing import Any

from torch import Tensor

from offroad.ops.conv1d import _op
from offroad.ops.conv1d.call import Call
from offroad.shims._common import refuse
from offroad.shims._conv import (
    POOLED_UPDATE_NAMES,
    as_state_dtype,
    is_silu,
    pooled_prefill,
    pooled_update_rows,
)
from offroad.shims.vllm._versions import HAS_NULL_BLOCK, VERSION, reordered

__all__ = ["causal_conv1d_fn", "causal_conv1d_update"]

_NULL_BLOCK = 0 if HAS_NULL_BLOCK else None
_OVER_X_NAMES = f"{POOLED_UPDATE_NAMES} out=x"


def causal_conv1d_fn(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    conv_states: Tensor,
    query_start_loc: Tensor,
    cache_indices: Tensor | None = None,
    has_initial_state: Tensor | None = None,
    activation: str | bool | None = "silu",
    pad_slot_id: int = -1,
    null_block_id: int | None = _NULL_BLOCK,
    metadata: Any = None,
    validate_data: bool = False,
    *,
    block_idx_first_scheduled_token: Tensor | None = None,
    block_idx_last_scheduled_token: Tensor | None = None,
    initial_state_idx: Tensor | None = None,
    num_computed_tokens: Tensor | None = None,
    block_size_to_align: int = 0,
) -> Tensor:
    """Prefill packed x (dim, tokens). `metadata` plans a launch, and data is always validated.

    The last two arguments are read only beside the block indices of prefix caching, which are refused.
    """
    refuse(
        block_idx_first_scheduled_token=block_idx_first_scheduled_token,
        block_idx_last_scheduled_token=block_idx_last_scheduled_token,
        initial_state_idx=initial_state_idx,
    )
    return pooled_prefill(
        x, weight, bias, conv_states, query_start_loc, cache_indices, has_initial_state, activation, pad_slot_id,
        null_block_id,
    )  # fmt: skip


def causal_conv1d_update(
    x: Tensor,
    conv_state: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    activation: str | bool | None = None,
    conv_state_indices: Tensor | None = None,
    num_accepted_tokens: Tensor | None = None,
    query_start_loc: Tensor | None = None,
    max_query_len: int = -1,
    null_block_id: int | None = _NULL_BLOCK,
    validate_data: bool = False,
    out: Tensor | None = None,
    *,
    pad_slot_id: int | None = -1,
    block_idx_last_scheduled_token: Tensor | None = None,
    initial_state_idx: Tensor | None = None,
) -> Tensor:
    """Decode, into `out` or else over x. `max_query_len` sizes a launch; each row's own length is used."""
    if block_idx_last_scheduled_token is not None or initial_state_idx is not None:
        refuse(
            block_idx_last_scheduled_token=block_idx_last_scheduled_token, initial_state_idx=initial_state_idx
        )
    slots, accepted, edges = pooled_update_rows(conv_state_indices, num_accepted_tokens, query_start_loc)
    if pad_slot_id is not None and pad_slot_id >= 0 and slots is not None:
        slots = slots.masked_fill(slots == pad_slot_id, -1)
    cast = as_state_dtype(x, conv_state)
    target, names = (cast, _OVER_X_NAMES) if out is None else (out, POOLED_UPDATE_NAMES)
    # Spelled out in Call's order: the canonical function's keywords cost a tenth of a batch of one.
    fields = (
        cast, weight, bias, conv_state, slots, edges, None, None, accepted, None, target,
        -1 if null_block_id is None else int(null_block_id), is_silu(activation), False, True, False, names,
    )  # fmt: skip
    call = tuple.__new__(Call, fields)
    _op(call)
    result = _op.as_result(call, target)
    return result if cast is x else result.to(x.dtype)


if VERSION < (0, 35):
    _null, _blocks = "null_block_id" * HAS_NULL_BLOCK, "block_idx_last_scheduled_token initial_state_idx"
    causal_conv1d_fn = reordered(
        causal_conv1d_fn,
        "pad_slot_id",
        f"{_null} block_idx_first_scheduled_token {_blocks} num_computed_tokens block_size_to_align metadata validate_data",
    )
    causal_conv1d_update = reordered(
        causal_conv1d_update, "max_query_len", f"{_null or 'pad_slot_id'} {_blocks} validate_data out"
    )
