"""xformers' attention. `op` picks a kernel, and has no effect."""

from collections.abc import Sequence
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor

from offroad.base.errors import InputError
from offroad.ops._modes import plain_torch
from offroad.shims._biased import biased_attention, biased_lse, op_takes
from offroad.shims._common import refuse
from offroad.shims._flash import merge
from offroad.shims._flash_backward import differentiate
from offroad.shims.xformers.ops.fmha._plans import is_structured, matrix, structured
from offroad.shims.xformers.ops.fmha._quantized import from_int4


def _heads(x: Tensor, shared: bool = False) -> Tensor:
    """With one axis of heads. Of those that are `shared` by expanding, one is kept."""
    if x.dim() == 3:
        return x[:, :, None]
    return (x[..., :1, :] if shared else x).flatten(2, -2)


def _is_shared(x: Tensor) -> bool:
    """An expanded leaf has a gradient for each head."""
    return x.stride(-2) == 0 and not (x.requires_grad and x.is_leaf and torch.is_grad_enabled())


def _has_one_head(*tensors: Tensor) -> bool:
    return all(x.shape[-2] == 1 or x.stride(-2) == 0 for x in tensors)


def _plain(query: Any, key: Any, value: Any) -> list[Tensor]:
    ranks = [x.dim() if isinstance(x, Tensor) else None for x in (query, key, value)]
    if len(set(ranks)) != 1 or ranks[0] not in (3, 4, 5):
        raise InputError(f"query, key and value must be tensors that all have 3, 4 or 5 axes, not {ranks}")
    # Groups and heads become one axis, where a mismatch would pair a query with another group's keys.
    if ranks[0] == 5 and not (key.shape[2] == value.shape[2] == query.shape[2] or _has_one_head(key, value)):
        raise InputError(
            f"key and value must have the {query.shape[2]} groups of query, "
            f"but their shapes are {tuple(key.shape)} and {tuple(value.shape)}"
        )
    return [x.dequantize() if hasattr(x, "dequant_func") else x for x in (query, key, value)]


def attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_bias: Any,
    p: float,
    scale: float | None,
    output_dtype: torch.dtype | None,
    return_lse: bool,
) -> tuple[Tensor, Any]:
    """The LSE is (batch, heads, tokens) or (batch, groups, heads, tokens)."""
    query, key, value = _plain(query, key, value)
    shared = _is_shared(key) and _is_shared(value)
    q, k, v = _heads(query), _heads(key, shared), _heads(value, shared)
    if k.dtype == v.dtype == torch.int32:
        k, v = from_int4(k, q), from_int4(v, q)
    is_wider = output_dtype is not None and output_dtype.itemsize > q.dtype.itemsize
    if is_wider:  # or it would be rounded already
        q, k, v = (x.to(output_dtype) for x in (q, k, v))
    if not p and op_takes(q, k, v) and (attn_bias is None or is_structured(attn_bias)):
        out, lse = structured(q, k, v, attn_bias, scale, return_lse)
    else:
        bias = matrix(attn_bias, query, k.shape[1])
        with plain_torch(q.device.type) if is_wider else nullcontext():
            out = biased_attention(q, k, v, bias, p, scale)
        lse = biased_lse(q, k, bias, scale) if return_lse else None
    if lse is not None and query.dim() == 5:
        lse = lse.unflatten(1, query.shape[2:4])
    return out.reshape(*query.shape[:-1], v.shape[-1]).to(output_dtype or out.dtype), lse


def memory_efficient_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_bias: Any = None,
    p: float = 0.0,
    scale: float | None = None,
    *,
    op: Any = None,
    output_dtype: torch.dtype | None = None,
) -> Tensor:
    """On (batch, tokens, dim), (batch, tokens, heads, dim) or (batch, tokens, groups, heads, dim)."""
    return attend(query, key, value, attn_bias, p, scale, output_dtype, False)[0]


def memory_efficient_attention_partial(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_bias: Any = None,
    p: float = 0.0,
    scale: float | None = None,
    *,
    op: Any = None,
    output_dtype: torch.dtype | None = None,
) -> tuple[Tensor, Tensor]:
    """The result and its LSE, which is -inf for a query that sees no key."""
    refuse(p=bool(p))
    return attend(query, key, value, attn_bias, 0.0, scale, output_dtype, True)


def memory_efficient_attention_backward(
    grad: Tensor,
    output: Tensor,
    lse: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_bias: Any = None,
    p: float = 0.0,
    scale: float | None = None,
    *,
    op: Any = None,
) -> tuple[Tensor, ...]:
    refuse(p=bool(p))
    qkv = _plain(query, key, value)

    def with_one_axis_of_heads(q: Tensor, k: Tensor, v: Tensor, return_lse: bool) -> tuple[Tensor, Tensor]:
        out, lse = attend(q, k, v, attn_bias, 0.0, scale, None, return_lse)
        return _heads(out), lse.flatten(1, -2)

    gradients = tuple(x.new_empty(x.shape) for x in qkv)
    differentiate(with_one_axis_of_heads, _heads(grad), qkv, _heads(output), lse.flatten(1, -2), gradients)
    return gradients


def merge_attentions(
    attn_split: Tensor | Sequence[Tensor],
    lse_split: Tensor | Sequence[Tensor],
    write_lse: bool = True,
    output_dtype: torch.dtype | None = None,
) -> tuple[Tensor, Tensor | None]:
    """Joins results of `memory_efficient_attention_partial`, given as lists or stacked."""
    outs, lses = (x if isinstance(x, Tensor) else torch.stack(list(x)) for x in (attn_split, lse_split))
    if outs.dim() not in (5, 6) or lses.shape != outs.shape[:2] + outs.shape[3:-1] + outs.shape[2:3]:
        raise InputError(
            "attn_split must have shape (parts, batch, tokens, [groups,] heads, dim), and lse_split (parts, "
            f"batch, [groups,] heads, tokens), not {tuple(outs.shape)} and {tuple(lses.shape)}"
        )
    out, lse = merge(outs, lses.movedim(-1, 2).to(torch.promote_types(lses.dtype, torch.float32)))
    lse = lse.movedim(1, -1).to(lses.dtype).contiguous()
    return out.to(output_dtype or outs.dtype).contiguous(), lse if write_lse else None
