"""The transform, as one small matrix product for each factor of a Kronecker product."""

import torch
import torch.nn.functional as F
from torch import Tensor

from offroad.base.errors import InputError
from offroad.ops._checks import FLOATS
from offroad.ops._modes import in_transform, is_watched, plain_torch
from offroad.shims.fast_hadamard_transform._matrices import matrix

_MOST_BITS = 5  # a factor of order n costs n products for each element
_kept: dict[tuple[int, torch.dtype, torch.device], Tensor] = {}


def _entries(order: int) -> list[list[int]]:
    return matrix(order)


_entries._dynamo_marked_constant = True  # type: ignore[attr-defined]


def _factor(order: int, like: Tensor) -> Tensor:
    if is_watched() or in_transform():
        return torch.tensor(_entries(order), dtype=like.dtype, device=like.device)
    if (key := (order, like.dtype, like.device)) not in _kept:
        with torch.inference_mode(False):  # a later call may need gradients
            _kept[key] = torch.tensor(_entries(order), dtype=like.dtype, device=like.device)
    return _kept[key]


def _orders(bits: int) -> list[int]:
    """Powers of two that are nearly equal, and whose product is 2 ** bits."""
    count = max(1, -(-bits // _MOST_BITS))
    return [1 << (bits + index) // count for index in range(count)]


def transform(x: Tensor, scale: float, base: int = 1) -> Tensor:
    """Rows are padded with zeros to `base` times a power of two, which is at least 4 unless `base` is 1."""
    if not isinstance(x, Tensor) or x.dtype not in (*FLOATS, torch.float64) or x.dim() == 0:
        given = f"{x.dtype} with {x.dim()} axes" if isinstance(x, Tensor) else type(x).__name__
        raise InputError(f"x must be a tensor of floats with at least one axis, not {given}")
    if x.numel() == 0:
        return x.clone()
    size, bits = x.shape[-1], 0 if base == 1 else 2
    while base << bits < size:
        bits += 1
    y = x.to(torch.promote_types(x.dtype, torch.float32))
    if size < base << bits:
        y = F.pad(y, (0, (base << bits) - size))
    *outer, inner = _orders(bits) if base == 1 else (base, *_orders(bits))
    with plain_torch(x.device.type):
        y = y.reshape(-1, inner) @ _factor(inner, y)
        for order in reversed(outer):
            y = _factor(order, y) @ y.reshape(-1, order, inner)
            inner *= order
    y = y.reshape(*x.shape[:-1], inner)[..., :size]
    return (y if scale == 1 else y * scale).to(x.dtype).contiguous()
