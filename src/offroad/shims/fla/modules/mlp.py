"""fla's feed-forward layer. `fuse_swiglu` only saves memory in training."""

from typing import Any

from torch import Tensor, nn

from offroad.shims.fla.modules.activations import swiglu

__all__ = ["GatedMLP"]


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
        if hidden_act != "swish":
            raise NotImplementedError(f"offroad supports hidden_act='swish' only, not {hidden_act!r}")
        self.hidden_size, self.hidden_ratio = hidden_size, 4 if hidden_ratio is None else hidden_ratio
        if intermediate_size is None:
            intermediate_size = int(hidden_size * self.hidden_ratio * 2 / 3)
            intermediate_size += -intermediate_size % 256
        self.intermediate_size, self.hidden_act, self.fuse_swiglu = intermediate_size, hidden_act, fuse_swiglu
        self.gate_proj = nn.Linear(hidden_size, intermediate_size, bias=False)
        self.up_proj = nn.Linear(hidden_size, intermediate_size, bias=False)
        self.down_proj = nn.Linear(intermediate_size, hidden_size, bias=False)

    def forward(self, x: Tensor, **kwargs: Any) -> Tensor:
        return self.down_proj(swiglu(self.gate_proj(x), self.up_proj(x)))
