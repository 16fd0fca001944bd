"""Attention over parts of the keys, merged. offroad's LSE has a gradient, so autograd needs no help."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from offroad.base.errors import InputError
from offroad.shims.xformers.ops.fmha._attention import memory_efficient_attention_partial, merge_attentions

__all__ = ["Partial", "memory_efficient_attention_partial_autograd", "merge_attentions_autograd"]


class Partial:
    def __init__(self, attn: Tensor, lse: Tensor) -> None:
        self._attn, self._lse = attn, lse

    def is_bmghk(self) -> bool:
        return self._attn.dim() == 5

    def apply(self, fn: Callable[[Tensor], Tensor]) -> "Partial":
        """`fn` rearranges tokens or heads. It must leave the last axis alone."""
        return type(self)(fn(self._attn), fn(self._lse.movedim(-1, 1)[..., None])[..., 0].movedim(1, -1))


def memory_efficient_attention_partial_autograd(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_bias: Any = None,
    p: float = 0.0,
    scale: float | None = None,
    *,
    op: Any = None,
    output_dtype: Any = None,
) -> Partial:
    return Partial(
        *memory_efficient_attention_partial(query, key, value, attn_bias, p, scale, output_dtype=output_dtype)
    )


def merge_attentions_autograd(*partials: Partial) -> Tensor:
    if not partials:
        raise InputError("No partials to merge")
    return merge_attentions([part._attn for part in partials], [part._lse for part in partials])[0]
