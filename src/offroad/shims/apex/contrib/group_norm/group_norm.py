"""apex's group norm, with SiLU if that is asked for."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from offroad.base.errors import InputError

__all__ = ["GroupNorm"]


class GroupNorm(nn.GroupNorm):
    def __init__(
        self,
        num_groups: int,
        num_channels: int,
        eps: float = 1e-5,
        affine: bool = True,
        device: Any = None,
        dtype: torch.dtype | None = None,
        act: str | None = None,
    ) -> None:
        super().__init__(num_groups, num_channels, eps, affine, device, dtype)
        self.act = act and act.lower()
        if self.act not in (None, "", "silu", "swish"):
            raise InputError(f"act must be 'silu', 'swish' or None, not {act!r}")

    def forward(self, input: Tensor) -> Tensor:
        """The result has the input's dtype, whatever the parameters' is."""
        wide = torch.promote_types(input.dtype, torch.float32)
        weight, bias = (x.to(wide) if self.affine else None for x in (self.weight, self.bias))
        y = F.group_norm(input.to(wide), self.num_groups, weight, bias, self.eps)
        return (F.silu(y) if self.act else y).to(input.dtype)
