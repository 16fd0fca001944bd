"""MurmurHash3, from which SGLang's seeded draws come."""

import torch
from torch import Tensor

WORD = 0xFFFFFFFF


def _times(x: Tensor, factor: int) -> Tensor:
    """Modulo 2^32. The signed form of the factor keeps the product within int64."""
    return x * (factor - (1 << 32) if factor >> 31 else factor) & WORD


def _rotated(x: Tensor, bits: int) -> Tensor:
    return (x << bits | x >> (32 - bits)) & WORD


def murmur3(*words: Tensor) -> Tensor:
    """MurmurHash3_x86_32, with a hash seed of 0, of 32-bit words held in int64 tensors that broadcast."""
    state = torch.zeros_like(words[0])
    for word in words:
        state = (
            _rotated(state ^ _times(_rotated(_times(word, 0xCC9E2D51), 15), 0x1B873593), 13) * 5 + 0xE6546B64
            & WORD
        )
    state = state ^ 4 * len(words)
    state = _times(state ^ state >> 16, 0x85EBCA6B)
    state = _times(state ^ state >> 13, 0xC2B2AE35)
    return state ^ state >> 16
