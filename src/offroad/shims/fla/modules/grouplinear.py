"""A linear layer whose weight is block-diagonal."""

import torch
from torch import Tensor, nn

from offroad.base.errors import InputError

__all__ = ["GroupLinear"]


class GroupLinear(nn.Module):
    def __init__(self, in_features: int, out_features: int, groups: int = 1, bias: bool = True) -> None:
        super().__init__()
        if groups <= 0 or in_features % groups or out_features % groups:
            raise InputError(f"groups = {groups} must divide both {in_features} and {out_features} features")
        self.in_features, self.out_features, self.groups = in_features, out_features, groups
        self.weight = nn.Parameter(torch.empty(out_features, in_features // groups))
        self.bias = nn.Parameter(torch.empty(out_features)) if bias else None
        self.reset_parameters()

    def reset_parameters(self) -> None:
        nn.init.kaiming_normal_(self.weight, a=2)
        if self.bias is not None:
            nn.init.zeros_(self.bias)

    def forward(self, x: Tensor) -> Tensor:
        rows = x.reshape(-1, self.groups, x.shape[-1] // self.groups).transpose(0, 1)
        y = (
            (rows @ self.weight.unflatten(0, (self.groups, -1)).mT)
            .transpose(0, 1)
            .reshape(*x.shape[:-1], self.out_features)
        )
        return y if self.bias is None else y + self.bias.to(y.dtype)
