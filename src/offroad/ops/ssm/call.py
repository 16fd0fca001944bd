"""One state space call. The native kernel reads these fields by position."""

import math
from typing import NamedTuple

import torch
from torch import Tensor


class Call(NamedTuple):
    x: Tensor  # one token may leave out the axis of tokens, and then also that of heads
    dt: Tensor
    A: Tensor
    B: Tensor
    C: Tensor
    D: Tensor | None = None
    z: Tensor | None = None
    dt_bias: Tensor | None = None
    state: Tensor | None = None
    slots: Tensor | None = None
    seq_idx: Tensor | None = None
    ends: Tensor | None = None
    dt_min: float = -math.inf
    dt_max: float = math.inf
    softplus: bool = False
    update: bool = False
    return_state: bool = False
    tokens_last: bool = False
    names: str = ""

    @property
    def state_shape(self) -> tuple[int, ...]:
        return *self.x.shape[1 if self.x.dim() < 4 else 2 :], self.B.shape[-1]


def written(call: Call) -> tuple[Tensor, ...]:
    return (call.state,) if call.update and call.state is not None else ()


def with_all_axes(call: Call) -> Call:
    """The call on views in which `x` has four axes, and `dt`, `A`, `D` and `dt_bias` broadcast against it."""

    def widen(call: Call, axis: int, *fields: str) -> Call:
        values = call._asdict()
        return Call(**values | {f: values[f].unsqueeze(axis) for f in fields if values[f] is not None})

    if call.x.dim() == 2:
        call = widen(widen(call, 1, "x", "dt", "B", "C", "z", "state"), 0, "A", "D", "dt_bias")
    if call.x.dim() == 3:
        call = widen(call, 1, "x", "dt", "B", "C", "z")
    for field, rank in (("dt", 4), ("A", 2), ("A", 3), ("D", 2), ("dt_bias", 2)):
        if (value := getattr(call, field)) is not None and value.dim() < rank:
            call = widen(call, -1, field)
    return call


def as_given(call: Call, out: Tensor, last: Tensor, picked: Tensor | None) -> tuple[Tensor | None, ...]:
    """The results of `with_all_axes(call)` as those of `call`."""
    out = out.movedim(1, 3) if call.tokens_last else out.reshape(call.x.shape)
    last = last.reshape(call.x.shape[0], *call.state_shape)
    return out.contiguous(), last.contiguous() if call.return_state else None, picked


def empty_results(call: Call) -> tuple[Tensor, Tensor | None, Tensor | None]:
    def states(count: int) -> Tensor:
        return call.x.new_empty((count, *call.state_shape), dtype=torch.float32)

    shape = call.x.shape
    return (
        call.x.new_empty((shape[0], *shape[2:], shape[1]) if call.tokens_last else shape),
        states(shape[0]) if call.return_state else None,
        None if call.ends is None else states(call.ends.shape[0]),
    )
