"""Block-sparse attention. Each row of blocks is a sequence, and the blocks that it sees are its pages."""

import torch
from torch import Tensor

from offroad.base.errors import InputError
from offroad.shims._common import refuse
from offroad.shims.flashinfer._attention import Result
from offroad.shims.flashinfer._batch import Scoring
from offroad.shims.flashinfer._tensors import check, tokens_first
from offroad.shims.flashinfer._wrapper import DType, spans
from offroad.shims.flashinfer.prefill import BatchPrefillWithPagedKVCacheWrapper
from offroad.shims.flashinfer.utils import ceil_div

__all__ = ["BlockSparseAttentionWrapper", "convert_bsr_mask_layout"]
STATEFUL = __all__[:1]


def convert_bsr_mask_layout(mask: Tensor, indptr: Tensor) -> Tensor:
    """From (blocks, R, C) to each query's row across its blocks, flattened."""
    rows = mask.split(spans("indptr", indptr, total=len(mask)).tolist())
    return torch.cat([mask.flatten()[:0], *(row.transpose(0, 1).flatten() for row in rows)])


class BlockSparseAttentionWrapper:
    """As upstream's do, `causal` and positions count the keys of the listed blocks alone."""

    def __init__(self, float_workspace_buffer: Tensor, backend: str = "auto") -> None:
        self._paged = BatchPrefillWithPagedKVCacheWrapper(float_workspace_buffer, backend=backend)
        self._blocks = 0, 0

    def reset_workspace_buffer(self, float_workspace_buffer: Tensor, int_workspace_buffer: Tensor) -> None:
        self._paged.reset_workspace_buffer(float_workspace_buffer, int_workspace_buffer)

    def plan(
        self,
        indptr: Tensor,
        indices: Tensor,
        M: int,
        N: int,
        R: int,
        C: int,
        num_qo_heads: int,
        num_kv_heads: int,
        head_dim: int,
        mask: Tensor | None = None,
        packed_mask: Tensor | None = None,
        causal: bool = False,
        pos_encoding_mode: str = "NONE",
        use_fp16_qk_reduction: bool = False,
        logits_soft_cap: float | None = None,
        sm_scale: float | None = None,
        rope_scale: float | None = None,
        rope_theta: float | None = None,
        q_data_type: DType = "float16",
        kv_data_type: DType | None = None,
        o_data_type: DType = "float16",
        non_blocking: bool = True,
        block_mask: Tensor | None = None,
    ) -> None:
        refuse(block_mask=block_mask)
        if R < 1 or C < 1 or N % C:
            raise InputError(f"R = {R} and C = {C} must be 1 or more, and C must divide N = {N}")
        counts = spans("indptr", indptr, ceil_div(M, R))
        if mask is not None and packed_mask is None:
            check("mask", mask, [int(counts.sum()), R, C], [torch.bool])
            mask = convert_bsr_mask_layout(mask, indptr)
        self._paged.plan(
            (torch.arange(len(indptr), device="cpu") * R).clamp(max=M), indptr, indices, torch.full_like(counts, C),
            num_qo_heads, num_kv_heads, head_dim, C, custom_mask=mask, packed_custom_mask=packed_mask, causal=causal,
            pos_encoding_mode=pos_encoding_mode, sm_scale=sm_scale, logits_soft_cap=logits_soft_cap,
            rope_scale=rope_scale, rope_theta=rope_theta, q_data_type=q_data_type, kv_data_type=kv_data_type,
            o_data_type=o_data_type,
        )  # fmt: skip
        self._blocks = N // C, C

    begin_forward = plan

    def run(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        scale_q: Tensor | None = None,
        scale_k: Tensor | None = None,
        scale_v: Tensor | None = None,
        out: Tensor | None = None,
        lse: Tensor | None = None,
        return_lse: bool = False,
        enable_pdl: bool | None = None,
    ) -> Result:
        self._paged._planned()
        for name, x in (("k", k), ("v", v)):
            if len(tokens_first(name, x, "NHD")) != self._blocks[0] * self._blocks[1]:
                raise InputError(f"{name} has {len(x)} tokens, which is not the N that was planned")
        cache = k.unflatten(0, self._blocks), v.unflatten(0, self._blocks)
        return self._paged.run(q, cache, scale_q, scale_k, scale_v, out=out, lse=lse, return_lse=return_lse)

    def forward(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        scale_q: Tensor | None = None,
        scale_k: Tensor | None = None,
        scale_v: Tensor | None = None,
        pos_encoding_mode: str = "NONE",
        use_fp16_qk_reduction: bool = False,
        logits_soft_cap: float | None = None,
        sm_scale: float | None = None,
        rope_scale: float | None = None,
        rope_theta: float | None = None,
    ) -> Result:
        """The older form, whose options replace the plan's."""
        causal = self._paged._planned()[1].causal
        self._paged._score(
            Scoring(causal, pos_encoding_mode, -1, logits_soft_cap, sm_scale, rope_scale, rope_theta)
        )
        return self.run(q, k, v, scale_q, scale_k, scale_v)

    def end_forward(self) -> None:
        """Does nothing, as upstream's does."""
