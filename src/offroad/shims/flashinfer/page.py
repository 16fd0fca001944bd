"""Writing to a paged cache."""

import torch
from torch import Tensor

from offroad.ops._checks import FLOATS
from offroad.ops._indexing import put_where, sequence_of_tokens, take_rows
from offroad.shims._common import check_out, overwrite, require
from offroad.shims.flashinfer._tensors import (
    FP8,
    Cache,
    check,
    check_indices,
    check_writable,
    keys_and_values,
)

__all__ = [
    "append_paged_kv_cache",
    "append_paged_mla_kv_cache",
    "get_batch_indices_positions",
    "get_seq_lens",
]
KERNELS = ["append_paged_kv_cache", "append_paged_mla_kv_cache", "get_batch_indices_positions"]


def get_seq_lens(kv_indptr: Tensor, kv_last_page_len: Tensor, page_size: int) -> Tensor:
    full_pages = (kv_indptr.diff() - 1).clamp(min=0)
    return kv_last_page_len + page_size * full_pages


def get_batch_indices_positions(
    append_indptr: Tensor,
    seq_lens: Tensor,
    nnz: int,
    batch_indices: Tensor | None = None,
    positions: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Each new token's sequence, and its place there. `seq_lens` counts the new tokens. Padding is in sequence -1."""
    check_indices("seq_lens", seq_lens, "batch")
    device, nnz = seq_lens.device, int(nnz)
    check_indices("append_indptr", append_indptr, len(seq_lens) + 1, device)
    for name, given in (("batch_indices", batch_indices), ("positions", positions)):
        if given is not None:
            check_out(name, given, [nnz], torch.int32, device)
    added = append_indptr.diff()
    require((added >= 0) & (append_indptr[1:] <= nnz), "append_indptr must rise to at most nnz")
    sequence, index, inside = sequence_of_tokens(append_indptr, nnz)
    sequences = torch.where(inside, sequence, -1).int()
    places = torch.where(
        inside, take_rows(seq_lens - added, sequence) + index, 0 if positions is None else positions
    ).int()
    return (
        sequences if batch_indices is None else overwrite(batch_indices, sequences),
        places if positions is None else overwrite(positions, places),
    )


def _append(
    writes: dict[str, tuple[Tensor, Tensor]],
    batch_indices: Tensor,
    positions: Tensor,
    kv_indices: Tensor,
    kv_indptr: Tensor,
    kv_last_page_len: Tensor,
) -> None:
    """`writes` has, by name, new tokens and their cache of (pages, tokens, ...)."""
    caches = tuple(cache for _, cache in writes.values())
    (pages, page_size), device = caches[0].shape[:2], caches[0].device
    check_indices("batch_indices", batch_indices, "tokens", device)
    check_indices("positions", positions, len(batch_indices), device)
    check_indices("kv_indices", kv_indices, "pages", device)
    check_indices("kv_last_page_len", kv_last_page_len, "batch")
    check_indices("kv_indptr", kv_indptr, len(kv_last_page_len) + 1, device)
    for name, (new, cache) in writes.items():
        check(f"the cache for {name}", cache, [pages, page_size, *cache.shape[2:]], (*FLOATS, *FP8), device)
        check_writable(**{f"the cache for {name}": cache})
        check(name, new, [len(positions), *cache.shape[2:]], [cache.dtype], device)

    sequence, position = batch_indices.long(), positions.long()
    entry = take_rows(kv_indptr, sequence) + position // page_size
    page = take_rows(kv_indices, entry).long()
    is_padding, keep = sequence == -1, sequence >= 0
    for holds, message in (
        (keep & (sequence < len(kv_last_page_len)), "batch_indices names a sequence that kv_indptr lacks"),
        (
            (position >= 0) & (entry < take_rows(kv_indptr, sequence + 1)),
            "positions has a place outside its sequence's pages",
        ),
        ((entry >= 0) & (entry < len(kv_indices)), "kv_indptr points outside kv_indices"),
        ((page >= 0) & (page < pages), f"kv_indices names a page outside the cache's {pages}"),
    ):
        require(holds | is_padding, message)
        keep = keep & holds
    is_inference = not torch.compiler.is_compiling() and any(cache.is_inference() for cache in caches)
    with torch.inference_mode() if is_inference else torch.no_grad():
        for new, cache in writes.values():
            put_where(cache, (page, position % page_size), new, keep)


def append_paged_kv_cache(
    append_key: Tensor,
    append_value: Tensor,
    batch_indices: Tensor,
    positions: Tensor,
    paged_kv_cache: Cache,
    kv_indices: Tensor,
    kv_indptr: Tensor,
    kv_last_page_len: Tensor,
    kv_layout: str = "NHD",
) -> None:
    k, v = keys_and_values(paged_kv_cache, kv_layout)
    writes = {"append_key": (append_key, k), "append_value": (append_value, v)}
    _append(writes, batch_indices, positions, kv_indices, kv_indptr, kv_last_page_len)


def append_paged_mla_kv_cache(
    append_ckv: Tensor,
    append_kpe: Tensor,
    batch_indices: Tensor,
    positions: Tensor,
    ckv_cache: Tensor,
    kpe_cache: Tensor,
    kv_indices: Tensor,
    kv_indptr: Tensor,
    kv_last_page_len: Tensor,
) -> None:
    for name, cache in (("ckv_cache", ckv_cache), ("kpe_cache", kpe_cache)):
        check(name, cache, ["pages", "tokens", "dim"], (*FLOATS, *FP8))
    writes = {"append_ckv": (append_ckv, ckv_cache), "append_kpe": (append_kpe, kpe_cache)}
    _append(writes, batch_indices, positions, kv_indices, kv_indptr, kv_last_page_len)
