"""Attention through torch's fused SDPA, for the calls in which that is exact."""

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend
from torch.nn.functional import scaled_dot_product_attention

from offroad.base import devices
from offroad.ops.attention.call import FP8, Call

_MOST_PROGRAMS = 65535  # on the axes of a GPU's grid that take the batch and the heads


def computes(call: Call) -> bool:
    extras = (call.qv, call.alibi_slopes, call.sinks)
    is_plain = not (call.return_lse or call.softcap) and all(extra is None for extra in extras)
    if not call.q.is_cpu and max(call.batch, call.q.shape[-2]) > _MOST_PROGRAMS:
        return False
    # Fused kernels scale after they mask.
    return is_plain and call.q.dtype != FP8 and call.score_scale > 0


def working_dtype(call: Call) -> torch.dtype:
    """Most CPUs multiply half precision several times slower than they convert it."""
    return torch.float32 if call.q.is_cpu else call.q.dtype


def _has_kernel(q: Tensor, k: Tensor, v: Tensor, **options: object) -> bool:
    try:
        choice = torch._fused_sdp_choice(q, k, v, **options)  # type: ignore[arg-type]
    except RuntimeError:  # the program has switched off the kernels that would do
        return False
    return bool(choice > SDPBackend.MATH.value)


def whole(call: Call) -> Tensor | None:
    """The output of a dense call, if it needs no mask and a fused kernel takes it."""
    queries, keys = call.q.shape[1], call.k.shape[1]
    sees_all = call.right < 0 or call.right >= queries - 1
    is_causal = not sees_all and call.right == 0 and queries == keys  # SDPA's mask is top-left
    if (
        not devices.row(call.q.device.type).tells_sdpa_choice
        or not (sees_all or is_causal)
        or 0 <= call.left < keys - 1
        or call.chunk
        or 0 in (call.q.numel(), call.k.numel())
        or any(most is not None for most in (call.max_seqlen_q, call.max_seqlen_k))
    ):
        return None
    q, k, v = (_aligned(x.to(working_dtype(call))).transpose(1, 2) for x in (call.q, call.k, call.v))
    heads, kv_heads = q.shape[1], k.shape[1]
    if not is_causal:  # a group's heads pose as the tokens of one head, so that each KV head is read once
        q = q.unflatten(1, (kv_heads, -1)).flatten(2, 3)
    grouped = q.shape[1] != kv_heads
    if grouped and not _has_kernel(q, k, v, is_causal=True, enable_gqa=True):
        k, v, grouped = *(x.repeat_interleave(heads // kv_heads, 1) for x in (k, v)), False
    if not _has_kernel(q, k, v, is_causal=is_causal, enable_gqa=grouped):
        return None
    out = scaled_dot_product_attention(
        q, k, v, is_causal=is_causal, scale=call.score_scale, enable_gqa=grouped
    )
    if out.is_cpu and not out.abs().amax(-1).all():  # with few keys, its kernel turns a row of NaN into 0
        return None
    by_token = out.reshape(-1, heads, queries, v.shape[-1]).transpose(1, 2)
    return call.q.new_empty(by_token.shape).copy_(by_token)


def _aligned(x: Tensor) -> Tensor:
    """torch chooses a GPU kernel by shapes, and the kernel then refuses odd strides."""
    *outer, step = x.stride()
    is_aligned = step == 1 and (x.is_cpu or all(n % 8 == 0 for n in (x.storage_offset(), *outer)))
    return x if is_aligned else x.clone(memory_format=torch.contiguous_format)


def takes_masks(call: Call) -> bool:
    if not devices.row(call.q.device.type).tells_sdpa_choice:
        return call.q.shape[-1] == call.v.shape[-1]  # nothing would say if its kernel assumes so
    dtype = working_dtype(call)
    q, v = (call.q.new_empty((1, 1, 16, x.shape[-1]), dtype=dtype) for x in (call.q, call.v))
    return _has_kernel(q, q, v, attn_mask=q.new_empty((1, 1, 16, 16)))


def can_mask(q: Tensor, k: Tensor) -> bool:
    """A mask is added to scores, so it cannot hide one that is not finite. To look would stall a GPU."""
    return not q.is_cpu or bool((q.sum() + k.sum()).isfinite())


def masked(q: Tensor, k: Tensor, v: Tensor, keep: Tensor, scale: float, all_see: bool = False) -> Tensor:
    """(batch, heads, tokens, dim), from q (batch, kv_heads, group * tokens, dim) and keep (batch, tokens, keys).

    The mask is passed even if it hides nothing: without one, bf16 on MPS is wrong before torch 2.11.
    """
    batch, tokens, _ = keep.shape
    # Devices differ on a row with no key, so it is shown all of them and zeroed afterwards.
    is_blind = None if all_see else ~keep.any(-1, keepdim=True)
    mask = (keep if is_blind is None else keep | is_blind).repeat(1, q.shape[2] // tokens, 1)[:, None]
    out = scaled_dot_product_attention(_aligned(q), _aligned(k), _aligned(v), mask, scale=scale)
    out = out.reshape(batch, -1, tokens, v.shape[-1])
    return out if is_blind is None else out.masked_fill(is_blind[:, None], 0)
