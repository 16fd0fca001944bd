"""The states that fla's layers keep between calls."""

from collections.abc import Callable, Iterator
from typing import Any, Self

import torch
from torch import Tensor

from offroad.base.errors import InputError
from offroad.shims._common import refuse

__all__ = ["Cache", "FLACache"]


def _mapped(state: Any, change: Callable[[Tensor], Tensor]) -> Any:
    if isinstance(state, tuple | list):
        return tuple(_mapped(part, change) for part in state)
    return state if state is None else change(state)


class Cache:
    """A dict of states for each layer."""

    is_compileable = False
    # transformers 5 would drop no tokens with `crop(0)`, by which fla means all of them.
    is_croppable = False

    def __init__(self, seen_tokens: int = 0, **kwargs: Any) -> None:
        refuse(offloading=kwargs.get("offloading"))
        self.states: list[dict[str, Any]] = []
        self._seen: list[int] = []
        self._seen_at_start = seen_tokens
        self._windows: dict[int, int | None] = {}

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
        """`attn_state` is appended along axis 1, and cut to the last `cache_kwargs["window_size"]`. The rest replace.

        `offset` counts the new tokens where there is no `attn_state` to count.
        """
        given = {"recurrent_state": recurrent_state, "conv_state": conv_state, "ffn_state": ffn_state}
        while len(self) <= layer_idx:
            self.states.append(dict.fromkeys([*given, "attn_state"]))
            self._seen.append(self._seen_at_start)
        state = self.states[layer_idx]
        window = self._windows[layer_idx] = (cache_kwargs or {}).get(
            "window_size", self._windows.get(layer_idx)
        )
        if attn_state and attn_state[0] is not None:
            offset = attn_state[0].shape[1]
            if state["attn_state"] is not None:
                attn_state = [
                    torch.cat(pair, 1) for pair in zip(state["attn_state"], attn_state, strict=True)
                ]
            given["attn_state"] = tuple(part[:, -(window or 0) :] for part in attn_state)
        state.update({name: value for name, value in given.items() if value is not None})
        self._seen[layer_idx] += 1 if offset is None else offset
        return state

    def get_seq_length(self, layer_idx: int | None = 0, cache_position: Tensor | None = None) -> int:
        return self._seen[layer_idx or 0] if (layer_idx or 0) < len(self) else 0

    get_query_offset = get_seq_length

    @property
    def is_sliding(self) -> list[bool]:
        return [self._windows.get(layer) is not None for layer in range(len(self))]

    def get_mask_sizes(self, query_length: int | Tensor, layer_idx: int) -> tuple[int, int]:
        """How many keys the queries see, and where those start. transformers 4 passes the queries' positions."""
        seen, window = self.get_seq_length(layer_idx), self._windows.get(layer_idx)
        held = seen if window is None else min(seen, window - 1)
        queries = len(query_length) if isinstance(query_length, Tensor) else query_length
        return held + queries, seen - held

    def activate_past_recording(self, **kwargs: Any) -> None:
        """As upstream's, it keeps no earlier states. `generate` calls this, and then reads `is_croppable`."""

    def crop(self, max_length: int) -> None:
        """Keeps that many tokens, or drops that many if it is negative."""
        lengths = [
            max(0, seen + max_length) if max_length < 0 else min(seen, max_length) for seen in self._seen
        ]
        layers = [layer for layer, length in enumerate(lengths) if length < self._seen[layer]]
        for layer in layers:
            if any(value is not None for name, value in self[layer].items() if name != "attn_state"):
                raise NotImplementedError(f"layer {layer} has a recurrent state, which cannot be taken back")
            if self._seen[layer] > (self._windows.get(layer) or self._seen[layer]):
                raise NotImplementedError(f"layer {layer} has dropped the tokens before its window")
        for layer in layers:
            state, self._seen[layer] = self[layer], lengths[layer]
            if state.get("attn_state") is not None:
                state["attn_state"] = tuple(part[:, : lengths[layer]] for part in state["attn_state"])

    def get_max_cache_shape(self, layer_idx: int = 0) -> int:
        return -1

    get_max_length = get_max_cache_shape

    def _change(self, change: Callable[[Tensor], Tensor]) -> None:
        for state in self.states:
            state.update({name: _mapped(value, change) for name, value in state.items()})

    def reorder_cache(self, beam_idx: Tensor) -> None:
        self._change(lambda x: x[beam_idx.to(x.device)])

    def batch_select_indices(self, indices: Tensor) -> None:
        self.reorder_cache(indices)

    def batch_repeat_interleave(self, repeats: int) -> None:
        self._change(lambda x: x.repeat_interleave(repeats, 0))

    def reset(self) -> None:
        self.states, self._seen, self._seen_at_start = [], [], 0

    def to_legacy_cache(self) -> tuple[dict[str, Any], ...]:
        return tuple(self.states)

    @classmethod
    def from_legacy_cache(cls, past_key_values: Any = None, seen_tokens: int = 0, **kwargs: Any) -> Self:
        if isinstance(past_key_values, cls):
            return past_key_values
        if hasattr(past_key_values, "states"):
            past_key_values, seen_tokens = past_key_values.states, past_key_values.get_seq_length()
        cache = cls(seen_tokens, **kwargs)
        if isinstance(past_key_values, tuple | list):
            cache.states = [dict(state) for state in past_key_values]
            cache._seen = [seen_tokens] * len(cache)
        elif past_key_values is not None and past_key_values.get_seq_length():
            # transformers' `generate` starts with an empty cache of its own, which older releases drop.
            raise InputError(
                f"past_key_values must hold fla's states, not a {type(past_key_values).__name__}"
            )
        return cache


FLACache = Cache
