"""One delta rule call. The native kernel reads these fields by position."""

from typing import NamedTuple

import torch
from torch import Tensor


class Call(NamedTuple):
    q: Tensor  # without k and v, it is (batch, all of q, k and v): one token for each sequence
    k: Tensor | None = None
    v: Tensor | None = None
    g: Tensor | None = None
    beta: Tensor | None = None
    A_log: Tensor | None = None
    dt_bias: Tensor | None = None
    g_key: Tensor | None = None
    g_value: Tensor | None = None
    state: Tensor | None = None
    slots: Tensor | None = None
    accepted: Tensor | None = None
    cu_seqlens: Tensor | None = None
    out: Tensor | None = None
    max_seqlen: int | None = None
    first_slot: int = 0
    scale: float | None = None
    beta_scale: float = 1.0
    softplus_beta: float = 1.0
    softplus_threshold: float = 20.0
    l2norm: bool = False
    beta_sigmoid: bool = False
    state_v_first: bool = False
    update: bool = False
    return_state: bool = False
    return_token_states: bool = False
    names: str = ""

    @property
    def batch(self) -> int:
        return self.q.shape[0] if self.cu_seqlens is None else self.cu_seqlens.shape[0] - 1

    @property
    def value_shape(self) -> tuple[int, ...]:
        """(rows, tokens, heads, dim)"""
        if self.v is not None:
            return tuple(self.v.shape)
        assert self.state is not None
        return self.q.shape[0], 1, self.state.shape[1], self.state.shape[2 if self.state_v_first else 3]

    @property
    def dim_k(self) -> int:
        if self.k is not None:
            return self.q.shape[3]
        assert self.state is not None
        return self.state.shape[3 if self.state_v_first else 2]

    @property
    def state_shape(self) -> tuple[int, int, int]:
        _, _, heads, dim_v = self.value_shape
        return (heads, dim_v, self.dim_k) if self.state_v_first else (heads, self.dim_k, dim_v)

    @property
    def token_state_dtype(self) -> torch.dtype:
        return torch.float32 if self.state is None else self.state.dtype

    @property
    def writes_each_token(self) -> bool:
        return self.update and self.slots is not None and self.slots.dim() == 2


def unpacked(call: Call) -> tuple[Call, Tensor, Tensor]:
    """The call with q, k and v apart, and its k and v."""
    if call.k is not None and call.v is not None:
        return call, call.k, call.v
    _, _, heads, dim_v = call.value_shape
    keys = (call.q.shape[1] - heads * dim_v) // 2
    q, k, v = call.q[:, None].split([keys, keys, heads * dim_v], 2)
    q, k, v = (
        q.unflatten(2, (-1, call.dim_k)),
        k.unflatten(2, (-1, call.dim_k)),
        v.unflatten(2, (heads, dim_v)),
    )
    g, beta = (None if gate is None else gate[:, None] for gate in (call.g, call.beta))
    return call._replace(q=q, k=k, v=v, g=g, beta=beta), k, v


def empty_results(call: Call) -> tuple[Tensor | None, Tensor | None]:
    rows, tokens, *_ = call.value_shape
    out = (call.q if call.v is None else call.v).new_empty(call.value_shape) if call.out is None else None
    if call.return_token_states:
        return out, call.q.new_empty((rows * tokens, *call.state_shape), dtype=call.token_state_dtype)
    final = (
        call.q.new_empty((call.batch, *call.state_shape), dtype=torch.float32) if call.return_state else None
    )
    return out, final
