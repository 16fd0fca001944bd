"""causal-conv1d's functions. History is the last columns of a state."""

from typing import Any

from torch import Tensor

from offroad.ops.conv1d import conv1d
from offroad.shims._conv import is_silu, whole_sequences
from offroad.shims._conv_reference import causal_conv1d_ref, causal_conv1d_update_ref

__all__ = [
    "CausalConv1dFn",
    "causal_conv1d_fn",
    "causal_conv1d_ref",
    "causal_conv1d_update",
    "causal_conv1d_update_ref",
]
KERNELS = ["causal_conv1d_fn", "causal_conv1d_update"]


def causal_conv1d_fn(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    seq_idx: Tensor | None = None,
    initial_states: Tensor | None = None,
    return_final_states: bool = False,
    final_states_out: Tensor | None = None,
    activation: str | None = None,
) -> Any:
    """Convolve x (batch, dim, tokens) with weight (dim, width)."""
    results = whole_sequences(
        x, weight, bias, seq_idx, initial_states, return_final_states, final_states_out, activation
    )
    return results if return_final_states else results[0]


def causal_conv1d_update(
    x: Tensor,
    conv_state: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    activation: str | None = None,
    cache_seqlens: Tensor | None = None,
    conv_state_indices: Tensor | None = None,
) -> Tensor:
    """Continue from conv_state, and shift x into it. With cache_seqlens, the state is a ring."""
    return conv1d(
        x, weight, bias, silu=is_silu(activation), state=conv_state, slots=conv_state_indices,
        shift=cache_seqlens is None, ring_positions=cache_seqlens, update=True,
        _names="state=conv_state slots=conv_state_indices ring_positions=cache_seqlens",
    )[0]  # fmt: skip


class CausalConv1dFn:
    """Upstream's is an autograd Function. The op has its own gradient."""

    apply = staticmethod(causal_conv1d_fn)
