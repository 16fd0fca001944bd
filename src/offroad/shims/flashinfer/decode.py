"""Attention for the last token of each sequence."""

from functools import partialmethod

import torch
from torch import Tensor

from offroad.base.errors import InputError
from offroad.ops._checks import FLOATS
from offroad.shims._common import refuse
from offroad.shims.flashinfer._attention import Result, attend
from offroad.shims.flashinfer._batch import Scoring, alone
from offroad.shims.flashinfer._tensors import FP8, Cache, check, keys_and_values, tokens_first
from offroad.shims.flashinfer._wrapper import DType, Form, Wrapper, form_of, longest, paged_lengths
from offroad.shims.flashinfer.utils import round_up

__all__ = [
    "BatchDecodeWithPagedKVCacheWrapper",
    "CUDAGraphBatchDecodeWithPagedKVCacheWrapper",
    "fast_decode_plan",
    "single_decode_with_kv_cache",
]
KERNELS, STATEFUL = __all__[3:], __all__[:3]


def single_decode_with_kv_cache(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    kv_layout: str = "NHD",
    pos_encoding_mode: str = "NONE",
    use_tensor_cores: bool = False,
    q_scale: float | None = None,
    k_scale: float | None = None,
    v_scale: float | None = None,
    window_left: int = -1,
    logits_soft_cap: float | None = None,
    sm_scale: float | None = None,
    rope_scale: float | None = None,
    rope_theta: float | None = None,
    return_lse: bool = False,
) -> Result:
    check("q", q, ["heads", "dim"], (*FLOATS, *FP8))
    q, k, v = q[None], tokens_first("k", k, kv_layout), tokens_first("v", v, kv_layout)
    scoring = Scoring(True, pos_encoding_mode, window_left, logits_soft_cap, sm_scale, rope_scale, rope_theta)
    found = attend(
        q,
        k,
        v,
        alone(q, k),
        scoring,
        q_scale=q_scale,
        k_scale=k_scale,
        v_scale=v_scale,
        return_lse=return_lse,
    )
    return found[0] if isinstance(found, Tensor) else (found[0][0], found[1][0])


class BatchDecodeWithPagedKVCacheWrapper(Wrapper):
    def __init__(
        self,
        float_workspace_buffer: Tensor,
        kv_layout: str = "NHD",
        use_cuda_graph: bool = False,
        use_tensor_cores: bool = False,
        paged_kv_indptr_buffer: Tensor | None = None,
        paged_kv_indices_buffer: Tensor | None = None,
        paged_kv_last_page_len_buffer: Tensor | None = None,
        backend: str = "auto",
        jit_args: object = None,
    ) -> None:
        refuse(jit_args=jit_args)
        super().__init__(
            float_workspace_buffer,
            kv_layout,
            use_cuda_graph,
            backend,
            paged_kv_indptr=paged_kv_indptr_buffer,
            paged_kv_indices=paged_kv_indices_buffer,
            paged_kv_last_page_len=paged_kv_last_page_len_buffer,
        )
        self._use_tensor_cores = use_tensor_cores
        self._q_len_per_req = 1

    @property
    def use_tensor_cores(self) -> bool:
        return self._use_tensor_cores

    def plan(
        self,
        indptr: Tensor,
        indices: Tensor,
        last_page_len: Tensor,
        num_qo_heads: int,
        num_kv_heads: int,
        head_dim: int,
        page_size: int,
        pos_encoding_mode: str = "NONE",
        window_left: int = -1,
        logits_soft_cap: float | None = None,
        q_data_type: DType | None = "float16",
        kv_data_type: DType | None = None,
        o_data_type: DType | None = None,
        data_type: DType | None = None,
        sm_scale: float | None = None,
        rope_scale: float | None = None,
        rope_theta: float | None = None,
        non_blocking: bool = True,
        block_tables: Tensor | None = None,
        seq_lens: Tensor | None = None,
        fixed_split_size: int | None = None,
        disable_split_kv: bool = False,
        q_len_per_req: int = 1,
        *,
        window_right: int = 0,
    ) -> None:
        refuse(block_tables=block_tables, window_right=window_right != 0)
        dtypes = q_data_type or data_type or "float16", kv_data_type or data_type, o_data_type
        form = form_of(num_qo_heads, num_kv_heads, head_dim, None, page_size, *dtypes)
        scoring = Scoring(
            True, pos_encoding_mode, window_left, logits_soft_cap, sm_scale, rope_scale, rope_theta
        )
        lengths = paged_lengths("", indptr, indices, last_page_len, page_size, seq_lens)
        self._plan(form, scoring, lengths, q_len_per_req, (indptr, indices, last_page_len))

    begin_forward = plan

    def _plan(
        self, form: Form, scoring: Scoring, lengths: Tensor, queries: int, pages: tuple[Tensor, ...]
    ) -> None:
        if queries < 1:
            raise InputError(f"q_len_per_req must be 1 or more, not {queries}")
        if self._use_cuda_graph and self._form is not None and queries != self._q_len_per_req:
            raise InputError(
                f"with use_cuda_graph, q_len_per_req must stay {self._q_len_per_req}, not become {queries}"
            )
        names = ("paged_kv_indptr", "paged_kv_indices", "paged_kv_last_page_len")
        bounds = queries, round_up(longest(lengths) + 1, *form.page)
        self._keep(form, scoring, len(lengths) * queries, bounds, **dict(zip(names, pages, strict=False)))
        self._q_len_per_req = queries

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
        q_len_per_req: int | None = None,
        skip_softmax_threshold_scale_factor: float | None = None,
        kv_cache_sf: Cache | None = None,
    ) -> Result:
        refuse(
            skip_softmax_threshold_scale_factor=skip_softmax_threshold_scale_factor or None,
            kv_cache_sf=kv_cache_sf,
        )
        form, scoring = self._planned(window_left)
        k, v = keys_and_values(paged_kv_cache, self._kv_layout)
        queries = self._q_len_per_req if q_len_per_req is None else q_len_per_req
        tokens = self._tokens // self._q_len_per_req * queries
        form.check(tokens, q, k, v)
        qo_indptr = torch.arange(0, tokens + 1, queries, dtype=torch.int32, device=self.device)
        batch = self._paged_batch(qo_indptr, *form.page)._replace(most_queries=queries)
        return attend(
            q, k, v, batch, scoring, dtype=form.out_dtype, q_scale=q_scale, k_scale=k_scale, v_scale=v_scale,
            head_scales=args, sinks=sinks, out=out, lse=lse, return_lse=return_lse,
        )  # fmt: skip

    run_return_lse = partialmethod(run, return_lse=True)

    def forward(
        self,
        q: Tensor,
        paged_kv_cache: Cache,
        pos_encoding_mode: str = "NONE",
        q_scale: float | None = None,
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
            Scoring(True, pos_encoding_mode, window_left, logits_soft_cap, sm_scale, rope_scale, rope_theta)
        )
        return self.run(
            q, paged_kv_cache, q_scale=q_scale, k_scale=k_scale, v_scale=v_scale, return_lse=_return_lse
        )

    forward_return_lse = partialmethod(forward, _return_lse=True)


class CUDAGraphBatchDecodeWithPagedKVCacheWrapper(BatchDecodeWithPagedKVCacheWrapper):
    def __init__(
        self,
        workspace_buffer: Tensor,
        indptr_buffer: Tensor,
        indices_buffer: Tensor,
        last_page_len_buffer: Tensor,
        kv_layout: str = "NHD",
        use_tensor_cores: bool = False,
    ) -> None:
        buffers = indptr_buffer, indices_buffer, last_page_len_buffer
        super().__init__(workspace_buffer, kv_layout, True, use_tensor_cores, *buffers)


def fast_decode_plan(
    self: BatchDecodeWithPagedKVCacheWrapper,
    indptr: Tensor,
    indices: Tensor,
    last_page_len: Tensor,
    num_qo_heads: int,
    num_kv_heads: int,
    head_dim: int,
    page_size: int,
    pos_encoding_mode: str = "NONE",
    window_left: int = -1,
    logits_soft_cap: float | None = None,
    q_data_type: DType | None = None,
    kv_data_type: DType | None = None,
    data_type: DType | None = None,
    sm_scale: float | None = None,
    rope_scale: float | None = None,
    rope_theta: float | None = None,
    non_blocking: bool = True,
    fixed_split_size: int | None = None,
    disable_split_kv: bool = False,
    q_len_per_req: int = 1,
    global_override_indptr_cpu: Tensor | None = None,
) -> None:
    """A later plan. For a CUDA graph it copies nothing: the caller fills the buffers."""
    if (first := self._form) is None:
        raise InputError("plan must be called once before fast_decode_plan")
    dtypes = q_data_type or data_type or first.q_dtype, kv_data_type or data_type or first.kv_dtype
    form = form_of(num_qo_heads, num_kv_heads, head_dim, None, page_size, *dtypes, first.out_dtype)
    scoring = Scoring(True, pos_encoding_mode, window_left, logits_soft_cap, sm_scale, rope_scale, rope_theta)
    on_host = indptr if global_override_indptr_cpu is None else global_override_indptr_cpu[: len(indptr)]
    lengths = paged_lengths("", on_host, indices, last_page_len, page_size, None)
    if self.is_cuda_graph_enabled:
        self._check_room("paged_kv_last_page_len", len(lengths))
    pages = () if self.is_cuda_graph_enabled else (indptr, indices, last_page_len)
    self._plan(form, scoring, lengths, q_len_per_req, pages)
