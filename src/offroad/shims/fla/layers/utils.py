"""What fla's layers, and programs' copies of them, use to drop padding and to reach their cache."""

from typing import Any

from torch import Tensor

from offroad.base.errors import InputError
from offroad.shims.fla.ops.utils.padding import (
    get_unpad_data,
    index_first_axis,
    index_put_first_axis,
    pad_input,
    unpad_input,
)

__all__ = [
    "get_layer_cache",
    "get_unpad_data",
    "get_unpad_indices_and_cu",
    "index_first_axis",
    "index_put_first_axis",
    "pad_input",
    "repad_hidden_states",
    "require_cache_layer_idx",
    "unpad_hidden_states",
    "unpad_input",
    "update_layer_cache",
]


def get_unpad_indices_and_cu(attention_mask: Tensor, q_len: int | None = None) -> tuple[Tensor, Tensor]:
    """The places and edges of the tokens that the mask's last `q_len` columns keep."""
    return get_unpad_data(attention_mask if q_len is None else attention_mask[:, -q_len:])[:2]


def unpad_hidden_states(
    hidden_states: Tensor, cu_seqlens: Tensor | None, attention_mask: Tensor | None, q_len: int
) -> tuple[Tensor, Tensor | None, Tensor | None]:
    """Packs the tokens that the mask's last columns keep. Returns them, their places and their edges."""
    if cu_seqlens is not None or attention_mask is None:
        return hidden_states, None, cu_seqlens
    batch = len(hidden_states)
    if attention_mask.dim() != 2 or len(attention_mask) != batch or attention_mask.shape[1] < q_len:
        raise InputError(
            f"attention_mask must have shape ({batch}, {q_len} or more), not {tuple(attention_mask.shape)}"
        )
    kept, edges = get_unpad_indices_and_cu(attention_mask, q_len)
    return hidden_states.flatten(0, 1)[kept][None], kept, edges


def repad_hidden_states(hidden_states: Tensor, indices: Tensor | None, batch_size: int, q_len: int) -> Tensor:
    return (
        hidden_states if indices is None else pad_input(hidden_states.squeeze(0), indices, batch_size, q_len)
    )


def require_cache_layer_idx(module: Any, past_key_values: Any) -> int | None:
    return getattr(module, "layer_idx", None) if past_key_values is None else _layer_index(module)


def _layer_index(module: Any) -> int:
    if getattr(module, "layer_idx", None) is None:
        raise InputError(f"{type(module).__name__} needs a layer_idx to use past_key_values")
    return module.layer_idx


def get_layer_cache(module: Any, past_key_values: Any) -> Any:
    if past_key_values is None or len(past_key_values) <= _layer_index(module):
        return None
    return past_key_values[module.layer_idx]


def update_layer_cache(module: Any, past_key_values: Any, **kwargs: Any) -> Any:
    return (
        None if past_key_values is None else past_key_values.update(layer_idx=_layer_index(module), **kwargs)
    )
