"""Rotary embedding of packed queries and keys, (tokens, heads, dim)."""

import torch
from torch import Tensor

from offroad.base.errors import InputError
from offroad.ops._indexing import sequence_of_tokens
from offroad.ops.rotary.portable import rotate
from offroad.shims._common import overwrite, require
from offroad.shims.flashinfer._angles import Bands, frequencies, turned
from offroad.shims.flashinfer._tensors import check, check_indices, check_writable

__all__ = [
    "apply_llama31_rope",
    "apply_llama31_rope_inplace",
    "apply_llama31_rope_pos_ids",
    "apply_llama31_rope_pos_ids_inplace",
    "apply_rope",
    "apply_rope_inplace",
    "apply_rope_pos_ids",
    "apply_rope_pos_ids_inplace",
    "apply_rope_with_cos_sin_cache",
    "apply_rope_with_cos_sin_cache_inplace",
]
KERNELS = __all__

_Pair = tuple[Tensor, Tensor]


def _positions(q: Tensor, indptr: Tensor, offsets: Tensor) -> Tensor:
    """A token that is in no sequence is at 0, where nothing turns."""
    check("q", q, ["tokens", "heads", "dim"])
    check_indices("offsets", offsets, "batch", q.device)
    check_indices("indptr", indptr, len(offsets) + 1, q.device)
    starts, ends = indptr[:-1], indptr[1:]
    require(
        (starts >= 0) & (starts <= ends) & (ends <= len(q)),
        "indptr must rise from 0 to at most the tokens of q",
    )
    sequence, index, inside = sequence_of_tokens(indptr, len(q))
    return torch.where(inside, offsets[sequence] + index, 0) if len(offsets) else sequence


def _rotated(
    q: Tensor,
    k: Tensor,
    pos_ids: Tensor,
    dim: int | None,
    interleave: bool,
    scale: float,
    theta: float,
    bands: Bands | None = None,
) -> _Pair:
    check("q", q, ["tokens", "heads", "dim"])
    check("k", k, [len(q), "heads", q.shape[2]], device=q.device)
    check_indices("pos_ids", pos_ids, len(q), q.device)
    rates = frequencies(q, dim, scale, theta, bands)
    return turned(q, pos_ids, rates, interleave), turned(k, pos_ids, rates, interleave)


def _write(rotated: _Pair, **targets: Tensor) -> None:
    check_writable(**targets)
    for target, values in zip(targets.values(), rotated, strict=True):
        overwrite(target, values)


def apply_rope_pos_ids(
    q: Tensor,
    k: Tensor,
    pos_ids: Tensor,
    rotary_dim: int | None = None,
    interleave: bool = False,
    rope_scale: float = 1,
    rope_theta: float = 1e4,
) -> _Pair:
    return _rotated(q, k, pos_ids, rotary_dim, interleave, rope_scale, rope_theta)


def apply_rope_pos_ids_inplace(
    q: Tensor,
    k: Tensor,
    pos_ids: Tensor,
    rotary_dim: int | None = None,
    interleave: bool = False,
    rope_scale: float = 1,
    rope_theta: float = 1e4,
) -> None:
    _write(_rotated(q, k, pos_ids, rotary_dim, interleave, rope_scale, rope_theta), q=q, k=k)


def apply_rope(
    q: Tensor,
    k: Tensor,
    indptr: Tensor,
    offsets: Tensor,
    rotary_dim: int | None = None,
    interleave: bool = False,
    rope_scale: float = 1,
    rope_theta: float = 1e4,
) -> _Pair:
    pos_ids = _positions(q, indptr, offsets)
    return _rotated(q, k, pos_ids, rotary_dim, interleave, rope_scale, rope_theta)


def apply_rope_inplace(
    q: Tensor,
    k: Tensor,
    indptr: Tensor,
    offsets: Tensor,
    rotary_dim: int | None = None,
    interleave: bool = False,
    rope_scale: float = 1,
    rope_theta: float = 1e4,
) -> None:
    pos_ids = _positions(q, indptr, offsets)
    _write(_rotated(q, k, pos_ids, rotary_dim, interleave, rope_scale, rope_theta), q=q, k=k)


def apply_llama31_rope_pos_ids(
    q: Tensor,
    k: Tensor,
    pos_ids: Tensor,
    rotary_dim: int | None = None,
    interleave: bool = False,
    rope_scale: float = 8,
    rope_theta: float = 5e5,
    low_freq_factor: float = 1,
    high_freq_factor: float = 4,
    old_context_len: int = 8192,
) -> _Pair:
    bands = low_freq_factor, high_freq_factor, old_context_len
    return _rotated(q, k, pos_ids, rotary_dim, interleave, rope_scale, rope_theta, bands)


def apply_llama31_rope_pos_ids_inplace(
    q: Tensor,
    k: Tensor,
    pos_ids: Tensor,
    rotary_dim: int | None = None,
    interleave: bool = False,
    rope_scale: float = 8,
    rope_theta: float = 5e5,
    low_freq_factor: float = 1,
    high_freq_factor: float = 4,
    old_context_len: int = 8192,
) -> None:
    bands = low_freq_factor, high_freq_factor, old_context_len
    _write(_rotated(q, k, pos_ids, rotary_dim, interleave, rope_scale, rope_theta, bands), q=q, k=k)


def apply_llama31_rope(
    q: Tensor,
    k: Tensor,
    indptr: Tensor,
    offsets: Tensor,
    rotary_dim: int | None = None,
    interleave: bool = False,
    rope_scale: float = 8,
    rope_theta: float = 5e5,
    low_freq_factor: float = 1,
    high_freq_factor: float = 4,
    old_context_len: int = 8192,
) -> _Pair:
    pos_ids = _positions(q, indptr, offsets)
    bands = low_freq_factor, high_freq_factor, old_context_len
    return _rotated(q, k, pos_ids, rotary_dim, interleave, rope_scale, rope_theta, bands)


def apply_llama31_rope_inplace(
    q: Tensor,
    k: Tensor,
    indptr: Tensor,
    offsets: Tensor,
    rotary_dim: int | None = None,
    interleave: bool = False,
    rope_scale: float = 8,
    rope_theta: float = 5e5,
    low_freq_factor: float = 1,
    high_freq_factor: float = 4,
    old_context_len: int = 8192,
) -> None:
    pos_ids = _positions(q, indptr, offsets)
    bands = low_freq_factor, high_freq_factor, old_context_len
    _write(_rotated(q, k, pos_ids, rotary_dim, interleave, rope_scale, rope_theta, bands), q=q, k=k)


def apply_rope_with_cos_sin_cache(
    positions: Tensor, query: Tensor, key: Tensor, head_size: int, cos_sin_cache: Tensor, is_neox: bool = True
) -> _Pair:
    """A token's heads may be flattened. A row of the table holds its cosines, then its sines."""
    check("cos_sin_cache", cos_sin_cache, ["positions", "rotary_dim"], [torch.float32])
    rows, dim = cos_sin_cache.shape
    if dim % 2 or not 0 < dim <= head_size:
        raise InputError(
            f"cos_sin_cache must rotate an even number of dims up to head_size = {head_size}, not {dim}"
        )
    check_indices("positions", positions, "tokens", cos_sin_cache.device)
    for name, x in (("query", query), ("key", key)):
        check(name, x, None, device=positions.device)
        if x.dim() < 2 or len(x) != len(positions) or x.shape[1:].numel() % head_size:
            raise InputError(
                f"{name} must have shape ({len(positions)}, heads * {head_size}), not {tuple(x.shape)}"
            )
    require(
        (positions >= 0) & (positions < rows), f"positions must lie within the {rows} rows of cos_sin_cache"
    )
    cos, sin = cos_sin_cache.index_select(0, positions).chunk(2, -1)

    def rotated(x: Tensor) -> Tensor:
        heads = x.reshape(len(x), x.shape[1:].numel() // head_size, head_size)
        return rotate(heads, cos, sin, not is_neox).to(x.dtype).reshape(x.shape)

    return rotated(query), rotated(key)


def apply_rope_with_cos_sin_cache_inplace(
    positions: Tensor, query: Tensor, key: Tensor, head_size: int, cos_sin_cache: Tensor, is_neox: bool = True
) -> None:
    rotated = apply_rope_with_cos_sin_cache(positions, query, key, head_size, cos_sin_cache, is_neox)
    _write(rotated, query=query, key=key)
