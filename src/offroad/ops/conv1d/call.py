"""One conv1d call. The native kernel reads these fields by position."""

from typing import NamedTuple

from torch import Tensor


class Call(NamedTuple):
    x: Tensor
    weight: Tensor
    bias: Tensor | None = None
    state: Tensor | None = None
    slots: Tensor | None = None
    cu_seqlens: Tensor | None = None
    seq_idx: Tensor | None = None
    has_history: Tensor | None = None
    accepted: Tensor | None = None
    ring_positions: Tensor | None = None
    out: Tensor | None = None
    null_slot: int = -1
    silu: bool = False
    shift: bool = False
    update: bool = False
    return_state: bool = False
    names: str = ""

    @property
    def batch(self) -> int:
        return self.x.shape[0] if self.cu_seqlens is None else self.cu_seqlens.shape[0] - 1

    @property
    def lag(self) -> int:
        """How many earlier tokens an output needs."""
        return self.weight.shape[1] - 1

    @property
    def channels_last(self) -> bool:
        """Whether the result's channels are adjacent in memory, where its shape says otherwise."""
        x = self.x
        return x.dim() == 3 and x.shape[2] > 1 and x.stride(1) <= x.stride(2)


def empty_results(call: Call) -> tuple[Tensor | None, Tensor | None]:
    x = call.x
    out = x.new_empty(x.mT.shape).mT if call.channels_last else x.new_empty(x.shape)
    final = x.new_empty((call.batch, x.shape[1], call.lag)) if call.return_state else None
    return out if call.out is None else None, final
