"""One attention call. The native kernel reads these fields by position."""

from typing import NamedTuple

import torch
from torch import Tensor

FP8 = torch.float8_e4m3fn

# The most queries or keys in one sequence.
LONGEST = 1 << 30


class Call(NamedTuple):
    q: Tensor
    k: Tensor
    v: Tensor
    qv: Tensor | None = None
    cu_seqlens_q: Tensor | None = None
    seqlens_q: Tensor | None = None
    cu_seqlens_k: Tensor | None = None
    seqlens_k: Tensor | None = None
    leftpad_k: Tensor | None = None
    cache_rows: Tensor | None = None
    page_table: Tensor | None = None
    k_new: Tensor | None = None
    v_new: Tensor | None = None
    cu_seqlens_new: Tensor | None = None
    rotary_cos: Tensor | None = None
    rotary_sin: Tensor | None = None
    rotary_offsets: Tensor | None = None
    alibi_slopes: Tensor | None = None
    sinks: Tensor | None = None
    q_descale: Tensor | None = None
    k_descale: Tensor | None = None
    v_descale: Tensor | None = None
    max_seqlen_q: int | None = None
    max_seqlen_k: int | None = None
    scale: float | None = None
    softcap: float = 0.0
    left: int = -1
    right: int = -1  # 0 when causal
    chunk: int = 0
    rotary_interleaved: bool = True
    return_lse: bool = False
    names: str = ""

    @property
    def batch(self) -> int:
        return self.q.shape[0] if self.cu_seqlens_q is None else self.cu_seqlens_q.shape[0] - 1

    @property
    def score_scale(self) -> float:
        if self.scale is not None:
            return self.scale
        return (self.q.shape[-1] + (0 if self.qv is None else self.qv.shape[-1])) ** -0.5

    @property
    def rotates_each_query(self) -> bool:
        """Otherwise every query takes the position of the first."""
        return self.left >= 0 or self.right >= 0 or self.chunk > 0

    @property
    def out_dtype(self) -> torch.dtype:
        return torch.bfloat16 if self.q.dtype == FP8 else self.q.dtype


def written(call: Call) -> tuple[Tensor, ...]:
    return () if call.k_new is None else (call.k, call.v)


def empty_results(call: Call) -> tuple[Tensor, Tensor | None]:
    *batch, tokens, heads, _ = call.q.shape
    out = call.q.new_empty((*batch, tokens, heads, call.v.shape[-1]), dtype=call.out_dtype)
    return out, call.q.new_empty((*batch, heads, tokens), dtype=torch.float32) if call.return_lse else None
