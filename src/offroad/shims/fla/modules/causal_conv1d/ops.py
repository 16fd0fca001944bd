"""fla's short convolution. x is (batch, tokens, dim), and a state has one column more than it needs.

`backend`, `cu_seqlens_cpu` and `chunk_indices` plan a launch, and cannot change the result.
"""

from typing import Any

import torch
from torch import Tensor, nn

from offroad.base.errors import InputError
from offroad.ops.conv1d import conv1d
from offroad.shims._common import refuse
from offroad.shims._conv import check_rank, is_silu
from offroad.shims._sequences import Sequences

__all__ = [
    "ShortConvolution",
    "causal_conv1d",
    "causal_conv1d_update",
    "causal_conv1d_update_states",
    "fast_causal_conv1d_fn",
]
KERNELS = ["causal_conv1d", "causal_conv1d_update"]


def _check(
    x: Tensor, weight: Any, residual: Tensor | None, state: Tensor | None, name: str, rows: int
) -> None:
    check_rank("weight", weight, 2, "dim, width")
    if residual is not None and residual.shape != x.shape:
        raise InputError(f"residual must have shape {tuple(x.shape)}, not {tuple(residual.shape)}")
    if state is not None and state.shape != (rows, *weight.shape):
        raise InputError(f"{name} must have shape {(rows, *weight.shape)}, not {tuple(state.shape)}")


def _last_columns(x: Tensor, state: Tensor | None, edges: Tensor | None, width: int) -> Tensor:
    """The last tokens of each sequence, behind what is left of its state."""
    if edges is None:
        edges = torch.arange(x.shape[0] + 1, device=x.device) * x.shape[1]
    position = edges.diff().long()[:, None] + torch.arange(-width, 0, device=x.device)
    tokens = x.flatten(0, 1) if x.numel() else x.new_zeros(1, x.shape[-1])
    fresh = tokens[(edges[:-1, None] + position).clamp(min=0)].mT
    position = position[:, None].expand_as(fresh)
    older = 0 if state is None else state.to(x.dtype).gather(2, (position + width).clamp(max=width - 1))
    return torch.where(position >= 0, fresh, older).contiguous()


def causal_conv1d(
    x: Tensor,
    weight: Any = None,
    bias: Tensor | None = None,
    residual: Tensor | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool | None = False,
    activation: str | None = None,
    backend: str | None = "triton",
    cu_seqlens: Tensor | None = None,
    cu_seqlens_cpu: Tensor | None = None,
    chunk_indices: Tensor | None = None,
    cp_context: Any = None,
    **kwargs: Any,
) -> tuple[Tensor, Tensor | None]:
    """The residual is added after the activation. Changes nothing."""
    refuse(cp_context=cp_context, seq_idx=kwargs.get("seq_idx") if cu_seqlens is None else None)
    check_rank("x", x, 3, "batch, tokens, dim")
    if cu_seqlens is not None and x.shape[0] != 1:
        raise InputError(f"with cu_seqlens, x must be a batch of 1, not {x.shape[0]}")
    _check(
        x, weight, residual, initial_state, "initial_state", len(x if cu_seqlens is None else cu_seqlens[1:])
    )
    y, _ = conv1d(
        x.mT if cu_seqlens is None else x[0], weight, bias, silu=is_silu(activation), cu_seqlens=cu_seqlens,
        state=None if initial_state is None else initial_state[..., 1:].to(x.dtype), _names="state=initial_state",
    )  # fmt: skip
    y = (y.mT if cu_seqlens is None else y[None]).contiguous()
    final = _last_columns(x, initial_state, cu_seqlens, weight.shape[1]) if output_final_state else None
    return y if residual is None else (y + residual).to(x.dtype), final


def fast_causal_conv1d_fn(
    x: Tensor,
    weight: Any = None,
    bias: Tensor | None = None,
    residual: Tensor | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool | None = False,
    activation: str | None = None,
    cu_seqlens: Tensor | None = None,
    cu_seqlens_cpu: Tensor | None = None,
    chunk_indices: Tensor | None = None,
    seq_idx: Tensor | None = None,
) -> tuple[Tensor, Tensor | None]:
    """Upstream's differs from `causal_conv1d` in its backward kernel."""
    return causal_conv1d(
        x,
        weight,
        bias,
        residual,
        initial_state,
        output_final_state,
        activation,
        cu_seqlens=cu_seqlens,
        seq_idx=seq_idx,
    )


def causal_conv1d_update_states(
    x: Tensor, state_len: int, initial_state: Tensor | None = None, cu_seqlens: Tensor | None = None
) -> Tensor:
    """The states that x leaves. Packed tokens may lack the batch axis."""
    x = x[None] if cu_seqlens is not None and x.dim() == 2 else x
    check_rank("x", x, 3, "batch, tokens, dim")
    shape = len(sequences := Sequences(x, cu_seqlens)), x.shape[2], state_len
    if initial_state is not None and initial_state.shape != shape:
        raise InputError(f"initial_state must have shape {shape}, not {tuple(initial_state.shape)}")
    return _last_columns(x, initial_state, sequences.edges, state_len)


def causal_conv1d_update(
    x: Tensor,
    cache: Tensor | None,
    residual: Tensor | None = None,
    weight: Any = None,
    bias: Tensor | None = None,
    activation: str | None = None,
) -> tuple[Tensor, Tensor | None]:
    """One token for each row of `cache`, which changes in place. Older layers pass None for no history."""
    if cache is None:
        check_rank("weight", weight, 2, "dim, width")
        empty = x.new_zeros(x.numel() // len(weight), *weight.shape)
        return causal_conv1d_update(x, empty, residual, weight, bias, activation)[0], None
    check_rank("cache", cache, 3, "batch, dim, width")
    if x.numel() != cache.shape[:2].numel():
        raise InputError(
            f"x must hold one token for each of the cache's {len(cache)} rows, not {tuple(x.shape)}"
        )
    _check(x, weight, residual, cache, "cache", len(cache))
    y, _ = conv1d(
        x.reshape(cache.shape[:2]), weight, bias, silu=is_silu(activation), state=cache, shift=True, update=True,
        _names="state=cache",
    )  # fmt: skip
    y = y.view(x.shape)
    return y if residual is None else (y + residual).to(x.dtype), cache


class ShortConvolution(nn.Conv1d):
    def __init__(
        self,
        hidden_size: int,
        kernel_size: int,
        bias: bool = False,
        activation: str | None = "silu",
        backend: str | None = "triton",
        device: Any = None,
        dtype: torch.dtype | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(
            hidden_size, hidden_size, kernel_size, padding=kernel_size - 1, groups=hidden_size, bias=bias,
            device=device, dtype=dtype,
        )  # fmt: skip
        is_silu(activation)
        self.hidden_size, self.activation, self.backend = hidden_size, activation, backend

    @property
    def state_size(self) -> int:
        return self.hidden_size * self.kernel_size[0]

    def forward(  # type: ignore[override]
        self,
        x: Tensor,
        residual: Tensor | None = None,
        mask: Tensor | None = None,
        cache: Tensor | None = None,
        output_final_state: bool = False,
        cu_seqlens: Tensor | None = None,
        chunk_indices: Tensor | None = None,
        **kwargs: Any,
    ) -> tuple[Tensor, Tensor | None]:
        """`mask` multiplies x in place. Without gradients, a step of one token updates `cache` in place."""
        check_rank("x", x, 3, "batch, tokens, dim")
        if mask is not None:
            if cu_seqlens is not None:
                raise InputError("mask cannot be combined with cu_seqlens")
            x = x.mul_(mask[..., None])
        if cu_seqlens is None:
            is_step = x.shape[1] == 1
        else:
            is_step = x.shape[:2] == (1, len(cu_seqlens) - 1) and bool((cu_seqlens.diff() == 1).all())
        if is_step and not torch.is_grad_enabled():
            return self.step(x, residual, cache, output_final_state, cu_seqlens)
        return causal_conv1d(
            x, self.weight[:, 0], self.bias, residual, cache, output_final_state, self.activation,
            cu_seqlens=cu_seqlens, **kwargs,
        )  # fmt: skip

    def step(
        self,
        x: Tensor,
        residual: Tensor | None,
        cache: Tensor | None,
        output_final_state: bool = False,
        cu_seqlens: Tensor | None = None,
    ) -> tuple[Tensor, Tensor | None]:
        if cache is None:
            cache = x.new_zeros(x.shape[:-1].numel(), self.hidden_size, self.kernel_size[0])
        y, cache = causal_conv1d_update(x, cache, residual, self.weight[:, 0], self.bias, self.activation)
        return y, cache if output_final_state else None
