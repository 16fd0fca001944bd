"""RWKV's token shift: the token before, less this one."""

from typing import Any

from torch import Tensor

from offroad.base.errors import InputError
from offroad.shims._common import refuse
from offroad.shims._conv import check_rank
from offroad.shims._sequences import Sequences

__all__ = ["TokenShift", "token_shift"]


def token_shift(
    x: Tensor,
    cu_seqlens: Tensor | None = None,
    cache: Tensor | None = None,
    output_cache: bool = False,
    chunk_indices: Tensor | None = None,
    cu_seqlens_cpu: Tensor | None = None,
    cp_context: Any = None,
) -> Any:
    """A cache holds each sequence's last token. `chunk_indices` and `cu_seqlens_cpu` plan a launch."""
    refuse(cp_context=cp_context)
    check_rank("x", x, 3, "batch, tokens, dim")
    sequences = Sequences(x, cu_seqlens)
    if cache is not None:
        shape = len(sequences), x.shape[2]
        if cache.shape not in (shape, (shape[0], 1, shape[1])):
            raise InputError(f"cache must have shape {shape}, not {tuple(cache.shape)}")
        cache = cache.reshape(shape)
    delta = sequences.previous(x, cache) - x
    return (delta, sequences.last(x, cache)) if output_cache else delta


class TokenShift:
    """Upstream's is an autograd Function, which always returns a pair."""

    @staticmethod
    def apply(
        x: Tensor,
        cu_seqlens: Tensor | None = None,
        cache: Tensor | None = None,
        output_cache: bool = False,
        chunk_indices: Tensor | None = None,
    ) -> tuple[Tensor, Tensor | None]:
        result = token_shift(x, cu_seqlens, cache, output_cache)
        return result if output_cache else (result, None)
