"""The helpers that programs import."""

import torch
from torch import Tensor

__all__ = ["ceil_div", "get_alibi_slopes", "next_positive_power_of_2", "round_up"]


def ceil_div(x: int, y: int) -> int:
    return -(-x // y)


def round_up(x: int, y: int) -> int:
    return ceil_div(x, y) * y


def next_positive_power_of_2(x: int) -> int:
    return 1 << max(x - 1, 0).bit_length()


def get_alibi_slopes(n_heads: int, device: torch.device | None = None) -> Tensor:
    """Those of the ALiBi paper. Heads beyond a power of two fall between the first ones."""
    whole = 1 << n_heads.bit_length() - 1
    head = torch.arange(n_heads, dtype=torch.float32, device=device)
    return torch.exp2(torch.where(head < whole, head + 1, head - whole + 0.5) * (-8 / whole))
