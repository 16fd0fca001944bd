"""xformers' gated feed-forward layer. `op` picks a kernel, and has no effect."""

from dataclasses import dataclass
from typing import Any, Self

from torch import Tensor, nn
from torch.nn.functional import linear, silu

from offroad.shims.xformers.ops.unbind import get_stack_strides

__all__ = [
    "SwiGLU",
    "SwiGLUEagerOp",
    "SwiGLUFusedOp",
    "SwiGLUOp",
    "SwiGLUOpDispatch",
    "SwiGLUPackedFusedOp",
    "swiglu",
    "swiglu_packed",
]


def swiglu(
    x: Tensor,
    w1: Tensor,
    b1: Tensor | None,
    w2: Tensor,
    b2: Tensor | None,
    w3: Tensor,
    b3: Tensor | None,
    *,
    op: Any = None,
) -> Tensor:
    return linear(silu(linear(x, w1, b1)) * linear(x, w2, b2), w3, b3)


def swiglu_packed(
    x: Tensor, w1w2: Tensor, b1b2: Tensor | None, w3: Tensor, b3: Tensor | None, *, op: Any
) -> Tensor:
    """`w1w2` is (2, hidden, features), and `b1b2` is (2, hidden)."""
    gate, value = linear(x, w1w2.flatten(0, 1), None if b1b2 is None else b1b2.flatten()).chunk(2, -1)
    return linear(silu(gate) * value, w3, b3)


@dataclass(frozen=True)
class SwiGLUOp:
    NAME: str
    PACKED_WEIGHTS: bool = False

    def supports(self, op: "SwiGLUOpDispatch") -> bool:
        return op.packed_weights or not self.PACKED_WEIGHTS

    def __call__(self, *args: Any) -> Tensor:
        return swiglu_packed(*args, op=self) if self.PACKED_WEIGHTS else swiglu(*args)


# The two fused ones are from older releases.
SwiGLUEagerOp, SwiGLUFusedOp, SwiGLUPackedFusedOp = (
    SwiGLUOp("eager"),
    SwiGLUOp("fused"),
    SwiGLUOp("fused.p", True),
)


@dataclass
class SwiGLUOpDispatch:
    device: Any
    dtype: Any
    dtype_autocast_gpu: Any
    packed_weights: bool
    bias_enabled: bool

    @property
    def op(self) -> SwiGLUOp:
        return SwiGLUEagerOp

    @classmethod
    def from_arguments(
        cls,
        x: Tensor,
        w1: Tensor,
        b1: Tensor | None,
        w2: Tensor,
        b2: Tensor | None,
        w3: Tensor,
        b3: Tensor | None,
    ) -> Self:
        is_packed = get_stack_strides((w1, w2), 0) is not None
        return cls(x.device, x.dtype, w1.dtype, is_packed, all(bias is not None for bias in (b1, b2, b3)))


class SwiGLU(nn.Module):
    def __init__(
        self,
        in_features: int,
        hidden_features: int | None,
        out_features: int | None = None,
        bias: bool = True,
        *,
        _pack_weights: bool = True,
    ) -> None:
        super().__init__()
        self.in_features, self.hidden_features = in_features, hidden_features or in_features
        self.out_features, self.op = out_features or in_features, None
        self.w12 = nn.Linear(in_features, 2 * self.hidden_features, bias) if _pack_weights else None
        if not _pack_weights:
            self.w1, self.w2 = (nn.Linear(in_features, self.hidden_features, bias) for _ in range(2))
        self.w3 = nn.Linear(self.hidden_features, self.out_features, bias)

    def forward(self, x: Tensor) -> Tensor:
        gate, value = (self.w1(x), self.w2(x)) if self.w12 is None else self.w12(x).chunk(2, -1)
        return self.w3(silu(gate) * value)
