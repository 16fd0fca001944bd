"""The states that fla's layers keep between calls."""

from collections.abc import Iterator
from typing import Any, Self

import torch
from torch import Tensor

__all__ = ["Cache", "FLACache"]


def _select(state: Any, rows: Tensor) -> Any:
    if isinstance(state, tuple | list):
        return tuple(_select(part, rows) for part in state)
    return state if state is None else state[rows.to(state.device)]


class Cache:
    """A dict of states for each layer."""

    is_compileable = False

    def __init__(self, seen_tokens: int = 0, **kwargs: Any) -> None:
        self.states: list[dict[str, Any]] = []
        self._seen: list[int] = []
        self._seen_at_start = seen_tokens

    def __len__(self) -> int:
        return len(self.states)

    def __iter__(self) -> Iterator[dict[str, Any]]:
        return iter(self.states)

    def __getitem__(self, layer_idx: int) -> dict[str, Any]:
        if layer_idx >= len(self):
            raise KeyError(f"the cache has {len(self)} layers, and no layer {layer_idx}")
        return self.states[layer_idx]

    def update(
        self,
        recurrent_state: Any = None,
        attn_state: Any = None,
        conv_state: Any = None,
        ffn_state: Any = None,
        layer_idx: int = 0,
        offset: int | None = 1,
        cache_kwargs: dict[str, Any] | None = None,
    ) -> dict[str, Any]:
        """`attn_state` is appended along axis 1, and cut to `cache_kwargs["window_size"]`. The rest replace."""
        given = {"recurrent_state": recurrent_state, "conv_state": conv_state, "ffn_state": ffn_state}
        while len(self) <= layer_idx:
            self.states.append(dict.fromkeys([*given, "attn_state"]))
            self._seen.append(self._seen_at_start)
        state = self.states[layer_idx]
        if attn_state is not None:
            if state["attn_state"] is not None:
                attn_state = [
                    torch.cat(pair, 1) for pair in zip(state["attn_state"], attn_state, strict=True)
                ]
            window = (cache_kwargs or {}).get("window_size") or 0
            given["attn_state"] = tuple(part[:, -window:] for part in attn_state)
        state.update({name: value for name, value in given.items() if value is not None})
        self._seen[layer_idx] += 1 if offset is None else offset
        return state

    def get_seq_length(self, layer_idx: int | None = 0) -> int:
        return self._seen[layer_idx or 0] if (layer_idx or 0) < len(self) else 0

    def get_max_cache_shape(self, layer_idx: int = 0) -> int:
        return -1

    def reorder_cache(self, beam_idx: Tensor) -> None:
        for state in self.states:
            state.update({name: _select(value, beam_idx) for name, value in state.items()})

    def reset(self) -> None:
        self.states, self._seen, self._seen_at_start = [], [], 0

    def to_legacy_cache(self) -> tuple[dict[str, Any], ...]:
        return tuple(self.states)

    @classmethod
    def from_legacy_cache(cls, past_key_values: Any = None, seen_tokens: int = 0, **kwargs: Any) -> Self:
        cache = cls(seen_tokens)
        if isinstance(past_key_values, tuple | list):
            cache.states, cache._seen = list(past_key_values), [seen_tokens] * len(past_key_values)
        return cache


FLACache = Cache
