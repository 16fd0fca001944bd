"""Multi-head latent attention: one shared head, whose compressed keys are also its values."""

import math

import torch
from torch import Tensor

from offroad.base.errors import InputError
from offroad.shims._common import refuse
from offroad.shims.flashinfer._attention import Result, check_results, on_the_op, results
from offroad.shims.flashinfer._batch import Scoring
from offroad.shims.flashinfer._tensors import FP8, check, check_indices
from offroad.shims.flashinfer._wrapper import Wrapper, form_of, longest, spans

__all__ = ["BatchMLAPagedAttentionWrapper"]
STATEFUL = __all__


class BatchMLAPagedAttentionWrapper(Wrapper):
    def __init__(
        self,
        float_workspace_buffer: Tensor,
        use_cuda_graph: bool = False,
        qo_indptr: Tensor | None = None,
        kv_indptr: Tensor | None = None,
        kv_indices: Tensor | None = None,
        kv_len_arr: Tensor | None = None,
        backend: str = "auto",
    ) -> None:
        if backend == "cutlass":
            raise NotImplementedError(
                "offroad does not support backend='cutlass' here, which runs with no plan"
            )
        buffers = {"qo_indptr": qo_indptr, "kv_indptr": kv_indptr, "kv_indices": kv_indices}
        super().__init__(
            float_workspace_buffer, "NHD", use_cuda_graph, backend, kv_len_arr=kv_len_arr, **buffers
        )

    def plan(
        self,
        qo_indptr: Tensor,
        kv_indptr: Tensor,
        kv_indices: Tensor,
        kv_len_arr: Tensor,
        num_heads: int,
        head_dim_ckv: int,
        head_dim_kpe: int,
        page_size: int,
        causal: bool,
        sm_scale: float,
        q_data_type: torch.dtype,
        kv_data_type: torch.dtype,
        use_profiler: bool = False,
    ) -> None:
        form = form_of(num_heads, 1, head_dim_kpe, head_dim_ckv, page_size, q_data_type, kv_data_type, None)
        refuse(use_profiler=use_profiler)
        if form.q_dtype in FP8 or form.kv_dtype != form.q_dtype:
            raise NotImplementedError(
                "offroad does not support fp8 here, or a kv_data_type other than q_data_type"
            )
        queries = spans("qo_indptr", qo_indptr)
        check_indices("kv_indices", kv_indices, "pages")
        pages = spans("kv_indptr", kv_indptr, len(queries), min(len(kv_indices), (2**31 - 1) // page_size))
        check_indices("kv_len_arr", kv_len_arr, len(queries))
        keys = kv_len_arr.cpu()
        if ((keys < 0) | (keys > pages * page_size)).any():
            raise InputError("kv_len_arr must lie between 0 and the room in each sequence's pages")
        self._keep(
            form,
            Scoring(causal, "NONE", -1, None, sm_scale, None, None),
            int(qo_indptr[-1].cpu()),
            (longest(queries), longest(pages) * page_size),
            qo_indptr=qo_indptr,
            kv_indptr=kv_indptr,
            kv_indices=kv_indices,
            kv_len_arr=kv_len_arr,
        )

    def run(
        self,
        q_nope: Tensor,
        q_pe: Tensor,
        ckv_cache: Tensor,
        kpe_cache: Tensor,
        out: Tensor | None = None,
        lse: Tensor | None = None,
        return_lse: bool = False,
        profiler_buffer: Tensor | None = None,
        kv_len: Tensor | None = None,
        page_table: Tensor | None = None,
        return_lse_base_on_e: bool = False,
        o_scale: float | None = None,
        *,
        ckv_scale: float | None = None,
        ckv_scale_arr: Tensor | None = None,
        kpe_scale: float | None = None,
    ) -> Result:
        refuse(profiler_buffer=profiler_buffer, kv_len=kv_len, page_table=page_table, o_scale=o_scale)
        refuse(ckv_scale=ckv_scale, ckv_scale_arr=ckv_scale_arr, kpe_scale=kpe_scale)
        form, scoring = self._planned()
        pages_of: tuple[int | str, int] = "pages", form.page[0]
        for name, x, shape in (
            ("q_nope", q_nope, (self._tokens, form.heads, form.dim_v)),
            ("q_pe", q_pe, (self._tokens, form.heads, form.dim)),
            ("ckv_cache", ckv_cache, (*pages_of, form.dim_v)),
            ("kpe_cache", kpe_cache, (*pages_of, form.dim)),
        ):
            check(f"{name}, as planned,", x, shape, [form.q_dtype], self.device)
        check_results(q_nope, form.dim_v, form.q_dtype, out, lse)
        queries, edges, keys, pages = map(
            self._buffer, ("qo_indptr", "kv_indptr", "kv_len_arr", "kv_indices")
        )
        batch = self._batch(queries, edges * form.page[0], keys, pages)
        k, v = kpe_cache[:, :, None], ckv_cache[:, :, None]
        found, sums = on_the_op(
            q_pe, k, v, batch, scoring, scoring.sm_scale, return_lse or lse is not None, qv=q_nope
        )
        return results(
            found, sums if sums is None or return_lse_base_on_e else sums / math.log(2), out, lse, return_lse
        )
