"""fla's feed-forward layer. `fuse_swiglu` only saves memory in training."""

from typing import Any

from torch import Tensor, nn

from offroad.base.errors import InputError
from offroad.shims.fla.modules.activations.ops import powglu, swiglu, swiglu_linear

__all__ = ["GatedMLP", "SwiGLULinear"]


class GatedMLP(nn.Module):
    def __init__(
        self,
        hidden_size: int,
        hidden_ratio: int | None = None,
        intermediate_size: int | None = None,
        hidden_act: str = "swish",
        fuse_swiglu: bool = True,
        powglu_power: float = 3.0,
    ) -> None:
        super().__init__()
        if hidden_act not in ("swish", "powlu"):
            raise InputError(f"hidden_act must be 'swish' or 'powlu', not {hidden_act!r}")
        self.powglu_power = powglu_power
        self.hidden_size, self.hidden_ratio = hidden_size, 4 if hidden_ratio is None else hidden_ratio
        if intermediate_size is None:
            intermediate_size = int(hidden_size * self.hidden_ratio * 2 / 3)
            intermediate_size += -intermediate_size % 256
        self.intermediate_size, self.hidden_act, self.fuse_swiglu = intermediate_size, hidden_act, fuse_swiglu
        self.gate_proj = nn.Linear(hidden_size, intermediate_size, bias=False)
        self.up_proj = nn.Linear(hidden_size, intermediate_size, bias=False)
        self.down_proj = nn.Linear(intermediate_size, hidden_size, bias=False)

    def forward(self, x: Tensor, **kwargs: Any) -> Tensor:
        gate, y = self.gate_proj(x), self.up_proj(x)
        return self.down_proj(
            swiglu(gate, y) if self.hidden_act == "swish" else powglu(gate, y, self.powglu_power)
        )


class SwiGLULinear(nn.Module):
    def forward(self, x: Tensor, y: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        return swiglu_linear(x, y, weight, bias)
