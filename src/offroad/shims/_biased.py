"""Attention with an arbitrary mask, dropout or float64, which the op does not take and torch's SDPA does."""

import torch
from torch import Tensor

from offroad.ops._checks import FLOATS
from offroad.ops._modes import plain_torch


def op_takes(q: Tensor, k: Tensor, v: Tensor) -> bool:
    """Under autocast SDPA also takes mixed dtypes, and a program that used it before may rely on that."""
    is_mixed = not q.dtype == k.dtype == v.dtype and torch.is_autocast_enabled(q.device.type)
    return q.dtype in FLOATS and not is_mixed


def biased_lse(q: Tensor, k: Tensor, bias: Tensor | None, scale: float | None) -> Tensor:
    """The LSE that goes with `biased_attention`, (batch, heads, queries). `bias` is added."""
    wide = torch.promote_types(q.dtype, torch.float32)
    with plain_torch(q.device.type):
        groups = q.to(wide).unflatten(2, (k.shape[2], q.shape[2] // k.shape[2]))
        scores = torch.einsum("bqghd,bkgd->bghqk", groups, k.to(wide)).flatten(1, 2)
    scores = scores * (q.shape[-1] ** -0.5 if scale is None else scale)
    return (scores if bias is None else scores + bias).logsumexp(-1)


def biased_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    bias: Tensor | None,
    dropout_p: float,
    scale: float | None,
    causal: bool = False,
) -> Tensor:
    """On (batch, tokens, heads, dim). `bias` broadcasts to (batch, heads, queries, keys); `causal` is top-left."""
    # Half precision would flatten the large values of a float mask, such as ALiBi's.
    is_wider = bias is not None and bias.dtype == torch.float32 and q.dtype.itemsize < 4
    if is_wider and q.dtype == k.dtype == v.dtype and not torch.is_autocast_enabled(q.device.type):
        return biased_attention(q.float(), k.float(), v.float(), bias, dropout_p, scale, causal).to(q.dtype)
    q, k, v = (x.transpose(1, 2) for x in (q, k, v))
    if k.shape[1] != q.shape[1]:
        k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
    if bias is not None:
        bias = (bias.to(q.dtype) if bias.is_floating_point() else bias).expand(*q.shape[:3], k.shape[2])
        if causal:
            future = torch.ones(bias.shape[-2:], dtype=torch.bool, device=q.device).triu(1)
            bias, causal = bias.masked_fill(future, -torch.inf if bias.is_floating_point() else 0), False
    out = torch.nn.functional.scaled_dot_product_attention(q, k, v, bias, dropout_p, causal, scale=scale)
    return out.transpose(1, 2).contiguous()
