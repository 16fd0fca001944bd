"""What fla's recurrent layers share: padding, the short convolutions and the cache."""

import math
from typing import Any

import torch
from torch import Tensor, nn

from offroad.base.errors import InputError
from offroad.shims._conv import check_rank
from offroad.shims.fla.layers.utils import (
    get_layer_cache,
    repad_hidden_states,
    unpad_hidden_states,
    update_layer_cache,
)
from offroad.shims.fla.modules.causal_conv1d.ops import ShortConvolution


def _expanded(name: str, size: float) -> int:
    if not math.isclose(size, round(size)):
        raise InputError(f"{name} must be a whole number, not {size}")
    return round(size)


class RecurrentLayer(nn.Module):
    """`mode` picks a kernel, and has no effect."""

    q_proj: nn.Linear
    k_proj: nn.Linear
    v_proj: nn.Linear
    o_proj: nn.Linear
    # Whether SiLU follows each of q, k and v where no convolution does.
    _silu = (True, True, True)

    def __init__(
        self,
        hidden_size: int,
        mode: str,
        layer_idx: int | None,
        use_short_conv: bool,
        conv_size: int,
        conv_bias: bool,
    ) -> None:
        super().__init__()
        if mode not in ("chunk", "fused_chunk", "fused_recurrent"):
            raise InputError(f"mode must be 'chunk', 'fused_chunk' or 'fused_recurrent', not {mode!r}")
        self.hidden_size, self.mode, self.layer_idx = hidden_size, mode, layer_idx
        self.use_short_conv, self.conv_size, self.conv_bias = use_short_conv, conv_size, conv_bias

    def _size_by_head(self, head_dim: int, expand_v: float, num_heads: int, num_v_heads: int | None) -> None:
        heads = num_heads if num_v_heads is None else num_v_heads
        if num_heads <= 0 or heads % num_heads:
            raise InputError(f"num_heads = {num_heads} does not divide num_v_heads = {heads}")
        self.expand_v, self.num_heads, self.num_v_heads = expand_v, num_heads, heads
        self.head_dim = self.head_k_dim = head_dim
        self.head_v_dim = _expanded("head_dim * expand_v", head_dim * expand_v)
        self.key_dim, self.value_dim = num_heads * head_dim, heads * self.head_v_dim

    def _size_by_width(self, expand_k: float, expand_v: float, num_heads: int) -> None:
        self.expand_k, self.expand_v, self.num_heads = expand_k, expand_v, num_heads
        self.key_dim = _expanded("hidden_size * expand_k", self.hidden_size * expand_k)
        self.value_dim = _expanded("hidden_size * expand_v", self.hidden_size * expand_v)
        if num_heads <= 0 or self.key_dim % num_heads or self.value_dim % num_heads:
            raise InputError(
                f"num_heads = {num_heads} does not divide the widths {self.key_dim} and {self.value_dim}"
            )
        self.head_k_dim, self.head_v_dim = self.key_dim // num_heads, self.value_dim // num_heads

    def _linears(self, *widths: int) -> list[nn.Linear]:
        return [nn.Linear(self.hidden_size, width, bias=False) for width in widths]

    def _add_convolutions(self, silu: tuple[bool, bool, bool] = (True, True, True)) -> None:
        if self.use_short_conv:
            self.q_conv1d, self.k_conv1d, self.v_conv1d = (
                ShortConvolution(
                    layer.out_features, self.conv_size, self.conv_bias, "silu" if is_silu else None
                )
                for layer, is_silu in zip((self.q_proj, self.k_proj, self.v_proj), silu, strict=True)
            )

    def _add_decays(self, rates: Tensor, steps: int) -> None:
        step = torch.empty(steps, dtype=torch.float32).uniform_(math.log(0.001), math.log(0.1)).exp()
        self.A_log, self.dt_bias = nn.Parameter(rates.log()), nn.Parameter(step.expm1().log())
        for parameter in (self.A_log, self.dt_bias):
            vars(parameter)["_no_weight_decay"] = True

    def _qkv(self, x: Tensor, states: Any, use_cache: bool, edges: Tensor | None) -> tuple[Any, Any]:
        """q, k and v, and their conv states."""
        projected = self.q_proj(x), self.k_proj(x), self.v_proj(x)
        if not self.use_short_conv:
            return [
                nn.functional.silu(y) if silu else y for y, silu in zip(projected, self._silu, strict=True)
            ], None
        convs = self.q_conv1d, self.k_conv1d, self.v_conv1d
        results = [
            conv(x=part, cache=state, output_final_state=use_cache, cu_seqlens=edges)
            for conv, part, state in zip(convs, projected, states or (None,) * 3, strict=True)
        ]
        return [y for y, _ in results], tuple(state for _, state in results)

    def _mix(
        self, x: Tensor, q: Tensor, k: Tensor, v: Tensor, **options: Any
    ) -> tuple[Tensor, Tensor | None]:
        """The recurrence, which takes the options, and then the norm. Returns each head's result, and the state."""
        raise NotImplementedError

    def forward(
        self,
        hidden_states: Tensor,
        attention_mask: Tensor | None = None,
        past_key_values: Any = None,
        use_cache: bool | None = False,
        output_attentions: bool | None = False,
        **kwargs: Any,
    ) -> tuple[Tensor, None, Any]:
        """The mask's last columns say which tokens count. The others give zeros."""
        check_rank("hidden_states", hidden_states, 3, "batch, tokens, dim")
        batch, tokens = hidden_states.shape[:2]
        x, kept, edges = unpad_hidden_states(hidden_states, kwargs.get("cu_seqlens"), attention_mask, tokens)
        past = get_layer_cache(self, past_key_values) or {}
        (q, k, v), conv_state = self._qkv(x, past.get("conv_state"), bool(use_cache), edges)
        q, k = (part.unflatten(-1, (-1, self.head_k_dim)) for part in (q, k))
        out, state = self._mix(
            x, q, k, v.unflatten(-1, (-1, self.head_v_dim)), initial_state=past.get("recurrent_state"),
            output_final_state=bool(use_cache), cu_seqlens=edges,
        )  # fmt: skip
        update_layer_cache(self, past_key_values, recurrent_state=state, conv_state=conv_state, offset=tokens)
        return repad_hidden_states(self.o_proj(out.flatten(-2)), kept, batch, tokens), None, past_key_values
