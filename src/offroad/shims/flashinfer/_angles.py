"""Rotary embedding whose angles are worked out from positions, with no table."""

import math

import torch
from torch import Tensor

from offroad.base.errors import InputError
from offroad.ops.rotary.portable import rotate

# Llama 3.1's low_freq_factor, high_freq_factor and old_context_len.
Bands = tuple[float, float, int]


def frequencies(x: Tensor, dim: int | None, scale: float, theta: float, bands: Bands | None = None) -> Tensor:
    """For the first `dim` dims of each head of `x`, or all."""
    dim = x.shape[-1] if dim is None else dim
    if dim % 2 or not 0 < dim <= x.shape[-1]:
        raise InputError(f"rotary_dim must be even, and from 2 to the head size {x.shape[-1]}, not {dim}")
    if not (scale > 0 and theta > 0):
        raise InputError(f"rope_scale and rope_theta must be above 0, not {scale} and {theta}")
    plain = theta ** (torch.arange(0, dim, 2, dtype=torch.float32, device=x.device) / -dim)
    if bands is None:
        return plain / scale
    low, high, context = bands
    if not low < high:
        raise InputError(f"low_freq_factor must be below high_freq_factor, but they are {low} and {high}")
    # A pair that turned often within the old context keeps its frequency.
    kept = ((plain * (context / math.tau) - low) / (high - low)).clamp(0, 1)
    return plain * (kept + (1 - kept) / scale)


def turned(x: Tensor, positions: Tensor, rates: Tensor, interleaved: bool = False) -> Tensor:
    """`x` is (tokens, heads, dim)."""
    angles = positions.float()[:, None] * rates
    return rotate(x, angles.cos(), angles.sin(), interleaved).to(x.dtype)
