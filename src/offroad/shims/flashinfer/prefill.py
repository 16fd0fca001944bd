"""Attention for any number of each sequence's last tokens."""

from functools import partial, partialmethod

import torch
from torch import Tensor

from offroad.ops._checks import FLOATS
from offroad.shims._common import refuse
from offroad.shims.flashinfer._attention import Result, attend
from offroad.shims.flashinfer._batch import Scoring, alone
from offroad.shims.flashinfer._tensors import FP8, Cache, check, dtype_of, keys_and_values, tokens_first
from offroad.shims.flashinfer._wrapper import (
    DType,
    Wrapper,
    form_of,
    longest,
    packed_masks,
    paged_lengths,
    spans,
)
from offroad.shims.flashinfer.quantization import packbits
from offroad.shims.flashinfer.utils import ceil_div, round_up

__all__ = [
    "BatchPrefillWithPagedKVCacheWrapper",
    "BatchPrefillWithRaggedKVCacheWrapper",
    "single_prefill_with_kv_cache",
    "single_prefill_with_kv_cache_return_lse",
]
KERNELS, STATEFUL = __all__[2:], __all__[:2]


def single_prefill_with_kv_cache(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    scale_q: Tensor | None = None,
    scale_k: Tensor | None = None,
    scale_v: Tensor | None = None,
    o_dtype: torch.dtype | None = None,
    custom_mask: Tensor | None = None,
    packed_custom_mask: Tensor | None = None,
    causal: bool = False,
    kv_layout: str = "NHD",
    pos_encoding_mode: str = "NONE",
    use_fp16_qk_reduction: bool = False,
    sm_scale: float | None = None,
    window_left: int = -1,
    logits_soft_cap: float | None = None,
    rope_scale: float | None = None,
    rope_theta: float | None = None,
    backend: str = "auto",
    return_lse: bool = False,
    kv_cache_sf: Cache | None = None,
    k_scale: float | None = None,
    v_scale: float | None = None,
) -> Result:
    refuse(kv_cache_sf=kv_cache_sf)
    check("q", q, ["tokens", "heads", "dim"], (*FLOATS, *FP8))
    k, v = tokens_first("k", k, kv_layout), tokens_first("v", v, kv_layout)
    if packed_custom_mask is not None:
        check(
            "packed_custom_mask", packed_custom_mask, [ceil_div(len(q) * len(k), 8)], [torch.uint8], q.device
        )
    elif custom_mask is not None:
        is_flat = isinstance(custom_mask, Tensor) and custom_mask.dim() == 1
        shape = [len(q) * len(k)] if is_flat else [len(q), len(k)]
        check("custom_mask", custom_mask, shape, [torch.bool, torch.uint8], q.device)
        packed_custom_mask = packbits(custom_mask.flatten(), "little")
    scoring = Scoring(
        causal, pos_encoding_mode, window_left, logits_soft_cap, sm_scale, rope_scale, rope_theta
    )
    return attend(
        q, k, v, alone(q, k, packed_custom_mask), scoring, dtype=dtype_of("o_dtype", o_dtype or q.dtype),
        k_scale=k_scale, v_scale=v_scale, head_scales=(scale_q, scale_k, scale_v), return_lse=return_lse,
    )  # fmt: skip


single_prefill_with_kv_cache_return_lse = partial(single_prefill_with_kv_cache, return_lse=True)


class BatchPrefillWithPagedKVCacheWrapper(Wrapper):
    def __init__(
        self,
        float_workspace_buffer: Tensor,
        kv_layout: str = "NHD",
        use_cuda_graph: bool = False,
        qo_indptr_buf: Tensor | None = None,
        paged_kv_indptr_buf: Tensor | None = None,
        paged_kv_indices_buf: Tensor | None = None,
        paged_kv_last_page_len_buf: Tensor | None = None,
        custom_mask_buf: Tensor | None = None,
        mask_indptr_buf: Tensor | None = None,
        backend: str = "auto",
        jit_args: object = None,
        jit_kwargs: object = None,
    ) -> None:
        refuse(jit_args=jit_args, jit_kwargs=jit_kwargs or None)
        super().__init__(
            float_workspace_buffer,
            kv_layout,
            use_cuda_graph,
            backend,
            qo_indptr=qo_indptr_buf,
            paged_kv_indptr=paged_kv_indptr_buf,
            paged_kv_indices=paged_kv_indices_buf,
            paged_kv_last_page_len=paged_kv_last_page_len_buf,
            custom_mask=custom_mask_buf,
            mask_indptr=mask_indptr_buf,
        )

    def plan(
        self,
        qo_indptr: Tensor,
        paged_kv_indptr: Tensor,
        paged_kv_indices: Tensor,
        paged_kv_last_page_len: Tensor,
        num_qo_heads: int,
        num_kv_heads: int,
        head_dim_qk: int,
        page_size: int,
        head_dim_vo: int | None = None,
        custom_mask: Tensor | None = None,
        packed_custom_mask: Tensor | None = None,
        causal: bool = False,
        pos_encoding_mode: str = "NONE",
        use_fp16_qk_reduction: bool = False,
        sm_scale: float | None = None,
        window_left: int = -1,
        logits_soft_cap: float | None = None,
        rope_scale: float | None = None,
        rope_theta: float | None = None,
        q_data_type: DType = "float16",
        kv_data_type: DType | None = None,
        o_data_type: DType | None = None,
        non_blocking: bool = True,
        prefix_len_ptr: Tensor | None = None,
        token_pos_in_items_ptr: Tensor | None = None,
        token_pos_in_items_len: int = 0,
        max_item_len_ptr: Tensor | None = None,
        seq_lens: Tensor | None = None,
        seq_lens_q: Tensor | None = None,
        block_tables: Tensor | None = None,
        max_token_per_sequence: int | None = None,
        max_sequence_kv: int | None = None,
        fixed_split_size: int | None = None,
        disable_split_kv: bool = False,
    ) -> None:
        _refuse_items(prefix_len_ptr, token_pos_in_items_ptr, token_pos_in_items_len, max_item_len_ptr)
        refuse(seq_lens_q=seq_lens_q, block_tables=block_tables)
        dtypes = q_data_type, kv_data_type, o_data_type
        form = form_of(num_qo_heads, num_kv_heads, head_dim_qk, head_dim_vo, page_size, *dtypes)
        queries = spans("qo_indptr", qo_indptr)
        pages = paged_kv_indptr, paged_kv_indices, paged_kv_last_page_len
        keys = paged_lengths("paged_kv_", *pages, page_size, seq_lens, len(queries))
        self._keep(
            form,
            Scoring(
                causal, pos_encoding_mode, window_left, logits_soft_cap, sm_scale, rope_scale, rope_theta
            ),
            int(qo_indptr[-1].cpu()),
            (longest(queries), round_up(longest(keys) + 1, page_size)),
            qo_indptr=qo_indptr,
            paged_kv_indptr=paged_kv_indptr,
            paged_kv_indices=paged_kv_indices,
            paged_kv_last_page_len=paged_kv_last_page_len,
            **packed_masks(custom_mask, packed_custom_mask, queries * keys),
        )

    begin_forward = plan

    def run(
        self,
        q: Tensor,
        paged_kv_cache: Cache,
        *args: Tensor | None,
        q_scale: float | None = None,
        k_scale: float | None = None,
        v_scale: float | None = None,
        out: Tensor | None = None,
        lse: Tensor | None = None,
        return_lse: bool = False,
        enable_pdl: bool | None = None,
        window_left: int | None = None,
        sinks: Tensor | None = None,
        kv_cache_sf: Cache | None = None,
        skip_softmax_threshold_scale_factor: float | None = None,
        use_fp16_softmax: bool | None = None,
        uses_spcompress: bool | None = None,
    ) -> Result:
        refuse(
            kv_cache_sf=kv_cache_sf,
            skip_softmax_threshold_scale_factor=skip_softmax_threshold_scale_factor or None,
            uses_spcompress=uses_spcompress,
        )
        form, scoring = self._planned(window_left)
        k, v = keys_and_values(paged_kv_cache, self._kv_layout)
        form.check(self._tokens, q, k, v)
        return attend(
            q, k, v, self._paged_batch(self._buffer("qo_indptr"), *form.page), scoring, dtype=form.out_dtype,
            q_scale=q_scale, k_scale=k_scale, v_scale=v_scale, head_scales=args, sinks=sinks, out=out, lse=lse,
            return_lse=return_lse,
        )  # fmt: skip

    run_return_lse = partialmethod(run, return_lse=True)

    def forward(
        self,
        q: Tensor,
        paged_kv_cache: Cache,
        causal: bool = False,
        pos_encoding_mode: str = "NONE",
        use_fp16_qk_reduction: bool = False,
        k_scale: float | None = None,
        v_scale: float | None = None,
        window_left: int = -1,
        logits_soft_cap: float | None = None,
        sm_scale: float | None = None,
        rope_scale: float | None = None,
        rope_theta: float | None = None,
        *,
        _return_lse: bool = False,
    ) -> Result:
        """The older form, whose options replace the plan's."""
        self._score(
            Scoring(causal, pos_encoding_mode, window_left, logits_soft_cap, sm_scale, rope_scale, rope_theta)
        )
        return self.run(q, paged_kv_cache, k_scale=k_scale, v_scale=v_scale, return_lse=_return_lse)

    forward_return_lse = partialmethod(forward, _return_lse=True)


class BatchPrefillWithRaggedKVCacheWrapper(Wrapper):
    def __init__(
        self,
        float_workspace_buffer: Tensor,
        kv_layout: str = "NHD",
        use_cuda_graph: bool = False,
        qo_indptr_buf: Tensor | None = None,
        kv_indptr_buf: Tensor | None = None,
        custom_mask_buf: Tensor | None = None,
        mask_indptr_buf: Tensor | None = None,
        backend: str = "auto",
        jit_args: object = None,
        jit_kwargs: object = None,
    ) -> None:
        refuse(jit_args=jit_args, jit_kwargs=jit_kwargs or None)
        super().__init__(
            float_workspace_buffer,
            kv_layout,
            use_cuda_graph,
            backend,
            qo_indptr=qo_indptr_buf,
            kv_indptr=kv_indptr_buf,
            custom_mask=custom_mask_buf,
            mask_indptr=mask_indptr_buf,
        )

    def plan(
        self,
        qo_indptr: Tensor,
        kv_indptr: Tensor,
        num_qo_heads: int,
        num_kv_heads: int,
        head_dim_qk: int,
        head_dim_vo: int | None = None,
        custom_mask: Tensor | None = None,
        packed_custom_mask: Tensor | None = None,
        causal: bool = False,
        pos_encoding_mode: str = "NONE",
        use_fp16_qk_reduction: bool = False,
        window_left: int = -1,
        logits_soft_cap: float | None = None,
        sm_scale: float | None = None,
        rope_scale: float | None = None,
        rope_theta: float | None = None,
        q_data_type: DType = "float16",
        kv_data_type: DType | None = None,
        o_data_type: DType | None = None,
        non_blocking: bool = True,
        prefix_len_ptr: Tensor | None = None,
        token_pos_in_items_ptr: Tensor | None = None,
        token_pos_in_items_len: int = 0,
        max_item_len_ptr: Tensor | None = None,
        fixed_split_size: int | None = None,
        disable_split_kv: bool = False,
        seq_lens: Tensor | None = None,
        seq_lens_q: Tensor | None = None,
        max_token_per_sequence: int | None = None,
        max_sequence_kv: int | None = None,
        v_indptr: Tensor | None = None,
        o_indptr: Tensor | None = None,
    ) -> None:
        _refuse_items(prefix_len_ptr, token_pos_in_items_ptr, token_pos_in_items_len, max_item_len_ptr)
        refuse(
            seq_lens=seq_lens, seq_lens_q=seq_lens_q, v_indptr=v_indptr, o_indptr=o_indptr
        )  # cuDNN's alone
        dtypes = q_data_type, kv_data_type, o_data_type
        form = form_of(num_qo_heads, num_kv_heads, head_dim_qk, head_dim_vo, None, *dtypes)
        if form.out_dtype in FP8:  # upstream's ragged kernels write no fp8
            form = form._replace(out_dtype=torch.bfloat16 if form.q_dtype in FP8 else form.q_dtype)
        queries = spans("qo_indptr", qo_indptr)
        keys = spans("kv_indptr", kv_indptr, len(queries))
        self._keep(
            form,
            Scoring(
                causal, pos_encoding_mode, window_left, logits_soft_cap, sm_scale, rope_scale, rope_theta
            ),
            int(qo_indptr[-1].cpu()),
            (longest(queries), longest(keys)),
            qo_indptr=qo_indptr,
            kv_indptr=kv_indptr,
            **packed_masks(custom_mask, packed_custom_mask, queries * keys),
        )

    begin_forward = plan

    def run(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        *args: Tensor | None,
        q_scale: float | None = None,
        k_scale: float | None = None,
        v_scale: float | None = None,
        o_scale: float | None = None,
        out: Tensor | None = None,
        lse: Tensor | None = None,
        return_lse: bool = False,
        enable_pdl: bool | None = None,
        kv_cache_sf: Cache | None = None,
    ) -> Result:
        refuse(o_scale=o_scale not in (None, 1), kv_cache_sf=kv_cache_sf)
        form, scoring = self._planned()
        k, v = tokens_first("k", k, self._kv_layout), tokens_first("v", v, self._kv_layout)
        form.check(self._tokens, q, k, v)
        edges = self._buffer("kv_indptr")
        return attend(
            q, k, v, self._batch(self._buffer("qo_indptr"), edges, edges.diff(), None), scoring,
            dtype=form.out_dtype, q_scale=q_scale, k_scale=k_scale, v_scale=v_scale, head_scales=args, out=out,
            lse=lse, return_lse=return_lse,
        )  # fmt: skip

    run_return_lse = partialmethod(run, return_lse=True)

    def forward(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        causal: bool = False,
        pos_encoding_mode: str = "NONE",
        use_fp16_qk_reduction: bool = False,
        window_left: int = -1,
        logits_soft_cap: float | None = None,
        sm_scale: float | None = None,
        rope_scale: float | None = None,
        rope_theta: float | None = None,
        *,
        _return_lse: bool = False,
    ) -> Result:
        """The older form, whose options replace the plan's."""
        self._score(
            Scoring(causal, pos_encoding_mode, window_left, logits_soft_cap, sm_scale, rope_scale, rope_theta)
        )
        return self.run(q, k, v, return_lse=_return_lse)

    forward_return_lse = partialmethod(forward, _return_lse=True)


def _refuse_items(prefix: Tensor | None, positions: Tensor | None, length: int, most: Tensor | None) -> None:
    """Those of multi-item scoring."""
    refuse(
        prefix_len_ptr=prefix,
        token_pos_in_items_ptr=positions,
        token_pos_in_items_len=length or None,
        max_item_len_ptr=most,
    )
