"""A mask as the attention op's arguments where it can be, and otherwise as a matrix."""

from typing import Any

import torch
from torch import Tensor

from offroad.base.errors import InputError
from offroad.ops.attention import attention
from offroad.shims._top_left import top_left_attention
from offroad.shims.xformers.ops.fmha import attn_bias as masks
from offroad.shims.xformers.ops.fmha._masks import TOP_LEFT, window_of

_NAMES = "q=query k=key v=value page_table=block_tables seqlens_k=kv_seqlen leftpad_k=kv_seqstarts"
# The masks that the op can apply without a matrix.
_STRUCTURED = {name: getattr(masks, name) for name in masks.__all__ if name.endswith("Mask")}


def is_structured(mask: Any) -> bool:
    kind = type(mask)
    if kind is not _STRUCTURED.get(kind.__name__) and not (
        kind.__name__ in _STRUCTURED and kind.__module__.endswith("fmha.attn_bias")
    ):
        return False
    if kind.__name__ == "BlockDiagonalCausalLocalAttentionMask":  # the op's windows start at the bottom right
        return mask.q_seqinfo.seqstart_py == mask.k_seqinfo.seqstart_py
    # Older releases' paged masks with gaps list one start fewer, and count their lengths in another way.
    return not hasattr(mask, "q_seqinfo") or len(mask.q_seqinfo.seqstart_py) == len(
        mask.k_seqinfo.seqstart_py
    )


def _check_sizes(mask: Any, q: Tensor, k: Tensor) -> None:
    queries, keys = mask.q_seqinfo.seqstart_py[-1], mask.k_seqinfo.seqstart_py[-1]
    if hasattr(mask, "block_tables"):
        fits, wanted = k.shape[1] % mask.page_size == 0, f"pages of {mask.page_size}"
    else:  # a cache may have room for more sequences
        fits, wanted = k.shape[1] == keys or (hasattr(mask.k_seqinfo, "seqlen") and k.shape[1] > keys), keys
    if not fits or (q.shape[0], k.shape[0], q.shape[1]) != (1, 1, queries):
        raise InputError(
            f"attn_bias is for a batch of 1 with {queries} queries and {wanted} keys, "
            f"but query has shape {tuple(q.shape)} and key {tuple(k.shape)}"
        )


def _layout(mask: Any, q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor, dict[str, Any]]:
    """The keys and values in the shape that the op takes with this layout."""
    _check_sizes(mask, q, k)
    queries, keys = mask.q_seqinfo, mask.k_seqinfo
    edges = queries.seqstart.to(q.device)
    layout = {"cu_seqlens_q": edges, "max_seqlen_q": queries.max_seqlen}
    # Lengths that grow in place pass `max_seqlen`, but never the padding.
    layout["max_seqlen_k"] = getattr(keys, "padding", keys.max_seqlen)
    starts = edges if keys is queries else keys.seqstart.to(q.device)
    if hasattr(keys, "seqlen"):
        layout["seqlens_k"] = keys.seqlen.to(q.device)
    is_gappy = "Gappy" in type(mask).__name__
    if is_gappy:
        layout["leftpad_k"] = starts[:-1]
    if hasattr(mask, "block_tables"):
        layout["page_table"] = mask.block_tables.to(q.device, torch.int32)
        pages = (k.shape[1] // mask.page_size, mask.page_size)
        return k[0].unflatten(0, pages), v[0].unflatten(0, pages), layout
    if is_gappy:  # every sequence is a span of the cache's one row
        layout["seqlens_k"] = starts[:-1] + layout["seqlens_k"]
        return k, v, layout | {"cache_rows": torch.zeros_like(starts[:-1])}
    return k[0], v[0], layout | {"cu_seqlens_k": starts}


def structured(
    q: Tensor, k: Tensor, v: Tensor, mask: Any, scale: float | None, return_lse: bool
) -> tuple[Tensor, Tensor | None]:
    corner = None if mask is None else _STRUCTURED[type(mask).__name__].corner
    kernel: Any = top_left_attention if corner == TOP_LEFT else attention
    options = {"scale": scale, "causal": corner is not None, "window": window_of(mask), "_names": _NAMES}
    if not hasattr(mask, "q_seqinfo"):
        return kernel(q, k, v, return_lse=return_lse, **options)
    k, v, layout = _layout(mask, q, k, v)
    out, lse = kernel(q[0], k, v, return_lse=return_lse, **options, **layout)
    return out[None], None if lse is None else lse[None]


def matrix(mask: Any, query: Tensor, keys: int) -> Tensor | None:
    """The bias as (batch, heads, queries, keys)."""
    shape = (query.shape[0], *query.shape[2:-1], query.shape[1], keys)
    if hasattr(mask, "block_tables"):
        slots = mask.block_tables.numel() * mask.page_size
        used = mask.materialize((shape[-2], slots), dtype=query.dtype, device=query.device)
        mask = torch.nn.functional.pad(used, (0, keys - used.shape[1]), value=-torch.inf).expand(shape)
    elif hasattr(mask, "materialize"):
        mask = mask.materialize(shape, dtype=query.dtype, device=query.device)
    if mask is None:
        return None
    if not isinstance(mask, Tensor) or not mask.is_floating_point():
        kind = getattr(mask, "dtype", type(mask).__name__)
        raise InputError(f"attn_bias must be a float tensor, which is added, or an AttentionBias, not {kind}")
    if mask.dim() != len(shape) or any(
        size not in (1, full) for size, full in zip(mask.shape, shape, strict=True)
    ):
        raise InputError(f"attn_bias must have shape {shape}, not {tuple(mask.shape)}")
    return mask[:, None] if len(shape) == 3 else mask.expand(shape).flatten(1, -3)
