"""The MLP of a Mamba block: FlashAttention's, with other defaults."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from offroad.shims.flash_attn.modules.mlp import GatedMlp

__all__ = ["GatedMLP"]


class GatedMLP(GatedMlp):
    def __init__(
        self,
        in_features: int,
        hidden_features: int | None = None,
        out_features: int | None = None,
        activation: Callable[[Tensor], Tensor] = nn.functional.silu,
        bias: bool = False,
        multiple_of: int = 128,
        device: Any = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(
            in_features,
            hidden_features,
            out_features,
            activation,
            bias,
            bias,
            multiple_of,
            False,
            device,
            dtype,
        )
