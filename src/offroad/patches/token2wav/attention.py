"""Gives the DiT's attention a mask and a back end that the device accepts."""

import functools
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from offroad.patches.token2wav import probes
from offroad.patches.token2wav.probes import Function

_TAKE_ANY_MASK = ("cpu", "cuda", "meta")


@functools.cache
def _fused_works(device: torch.device, dtype: torch.dtype, heads: int, size: int, masked: bool) -> bool:
    q, k, v = probes.wave(3, 2, heads, 24, size).to(dtype)
    masks = [probes.wave(2, 1, 10, 24) > -0.5] if masked else []
    return probes.works_on(device, F.scaled_dot_product_attention, q[:, :, :10], k, v, *masks)


def _backend(layer: Any, x: Tensor, mask: Tensor | None) -> AbstractContextManager[Any]:
    device = x.device.type
    casts = torch.amp.is_autocast_available(device) and torch.is_autocast_enabled(device)
    dtype = torch.get_autocast_dtype(device) if casts else x.dtype
    if _fused_works(x.device, dtype, layer.num_heads, layer.head_dim, mask is not None):
        return nullcontext()
    return sdpa_kernel(SDPBackend.MATH)


def _expanded(mask: Tensor | None, x: Tensor, keys: int) -> Tensor | None:
    """One row for each query. To drop an all-true mask we would have to wait for the device."""
    return None if mask is None else mask.expand(*x.shape[:2], keys).contiguous()


def whole(original: Function) -> Function:
    probes.require_parameters(original, "x attn_mask")

    @functools.wraps(original)
    def forward(self: Any, x: Tensor, attn_mask: Tensor) -> Any:
        if x.device.type in _TAKE_ANY_MASK:
            return original(self, x, attn_mask)
        with _backend(self, x, attn_mask):
            return original(self, x, _expanded(attn_mask, x, x.shape[1]))

    return forward


def chunk(original: Function) -> Function:
    probes.require_parameters(original, "x att_cache attn_mask")

    @functools.wraps(original)
    def forward_chunk(
        self: Any, x: Tensor, att_cache: Tensor | None = None, attn_mask: Tensor | None = None
    ) -> Any:
        if x.device.type in _TAKE_ANY_MASK:
            return original(self, x, att_cache, attn_mask)
        keys = x.shape[1] + (0 if att_cache is None else att_cache.shape[2])
        with _backend(self, x, attn_mask):
            return original(self, x, att_cache, _expanded(attn_mask, x, keys))

    return forward_chunk
