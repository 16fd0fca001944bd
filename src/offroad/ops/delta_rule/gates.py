"""The delta rule's inputs in portable fp32. Each is upcast first: a bf16 sum moves g by up to 1.6%."""

import torch
from torch import Tensor


def log_decay(
    a: Tensor, A_log: Tensor | None, dt_bias: Tensor | None, sharpness: float = 1.0, threshold: float = 20.0
) -> Tensor:
    if A_log is None:
        return a.float()
    x = a.float() if dt_bias is None else a.float() + dt_bias.float()
    return -A_log.float().exp() * torch.nn.functional.softplus(x, sharpness, threshold)


def unit_length(x: Tensor) -> Tensor:
    x = x.float()
    return x * torch.rsqrt(x.square().sum(-1, keepdim=True) + 1e-6)
