"""FlashAttention's Triton version, which programs use for its `bias`. Its causal mask starts at the top left."""

from typing import Any

from torch import Tensor

from offroad.base.errors import InputError
from offroad.ops._modes import plain_torch
from offroad.ops.attention import attention
from offroad.shims._biased import biased_attention
from offroad.shims._flash import NAMES, unpack
from offroad.shims._top_left import top_left_attention

__all__ = KERNELS = ["flash_attn_func", "flash_attn_kvpacked_func", "flash_attn_qkvpacked_func"]


def flash_attn_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    bias: Tensor | None = None,
    causal: bool = False,
    softmax_scale: float | None = None,
) -> Tensor:
    """`bias` broadcasts to (batch, heads, queries, keys)."""
    scale = softmax_scale or None
    if bias is None:
        kernel: Any = top_left_attention if causal else attention
        return kernel(q, k, v, scale=scale, _names=NAMES)[0]
    if bias.dim() != 4 or not bias.is_floating_point():
        raise InputError(f"bias must be a float tensor with 4 axes, not {bias.dtype} of {tuple(bias.shape)}")
    with plain_torch(q.device.type):
        return biased_attention(q, k, v, bias, 0.0, scale, causal)


def flash_attn_kvpacked_func(
    q: Tensor,
    kv: Tensor,
    bias: Tensor | None = None,
    causal: bool = False,
    softmax_scale: float | None = None,
) -> Tensor:
    k, v = unpack("kv", kv, 5)
    return flash_attn_func(q, k, v, bias, causal, softmax_scale)


def flash_attn_qkvpacked_func(
    qkv: Tensor, bias: Tensor | None = None, causal: bool = False, softmax_scale: float | None = None
) -> Tensor:
    q, k, v = unpack("qkv", qkv, 5)
    return flash_attn_func(q, k, v, bias, causal, softmax_scale)
