"""Merging attention over separate sets of keys, and batches that share a prefix. A state is a result and its LSE."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from offroad.base.errors import InputError
from offroad.ops._indexing import spread
from offroad.shims._common import overwrite
from offroad.shims._flash import merge
from offroad.shims.flashinfer._tensors import Cache, check, check_writable
from offroad.shims.flashinfer._wrapper import DType
from offroad.shims.flashinfer.prefill import BatchPrefillWithPagedKVCacheWrapper, single_prefill_with_kv_cache

__all__ = [
    "BatchDecodeWithSharedPrefixPagedKVCacheWrapper",
    "BatchPrefillWithSharedPrefixPagedKVCacheWrapper",
    "MultiLevelCascadeAttentionWrapper",
    "merge_state",
    "merge_state_in_place",
    "merge_states",
]
KERNELS, STATEFUL = __all__[3:], __all__[:3]

_State = tuple[Tensor, Tensor]


def _merged(v: Tensor, s: Tensor) -> _State:
    values, lse = merge(v.float(), s.float() * math.log(2))
    return values.to(v.dtype), lse / math.log(2)


def _both(names: str, v: Tensor, s: Tensor, v_other: Tensor, s_other: Tensor) -> _State:
    first, *others = names.split()
    check(first, v, ["tokens", "heads", "dim"])
    for name, x, shape in zip(
        others, (s, v_other, s_other), (v.shape[:2], v.shape, v.shape[:2]), strict=True
    ):
        check(name, x, shape, device=v.device)
    return _merged(torch.stack([v, v_other.to(v.dtype)]), torch.stack([s.float(), s_other.float()]))


def merge_state(v_a: Tensor, s_a: Tensor, v_b: Tensor, s_b: Tensor) -> _State:
    return _both("v_a s_a v_b s_b", v_a, s_a, v_b, s_b)


def merge_state_in_place(
    v: Tensor, s: Tensor, v_other: Tensor, s_other: Tensor, mask: Tensor | None = None
) -> None:
    """`mask` picks the tokens to merge."""
    state = _both("v s v_other s_other", v, s, v_other, s_other)
    check_writable(v=v, s=s)
    if mask is not None:
        check("mask", mask, [len(v)], [torch.bool, torch.uint8], v.device)
    for target, values in zip((v, s), state, strict=True):
        overwrite(
            target, values if mask is None else torch.where(spread(mask.bool(), values), values, target)
        )


def merge_states(v: Tensor, s: Tensor) -> _State:
    check("v", v, ["tokens", "states", "heads", "dim"])
    check("s", s, v.shape[:3], device=v.device)
    return _merged(v.transpose(0, 1), s.transpose(0, 1))


class MultiLevelCascadeAttentionWrapper:
    """Each level groups the same queries in its own way, over keys of its own. Only the last is causal."""

    def __init__(
        self,
        num_levels: int,
        float_workspace_buffer: Tensor,
        kv_layout: str = "NHD",
        use_cuda_graph: bool = False,
        qo_indptr_buf_arr: Sequence[Tensor] | None = None,
        paged_kv_indptr_buf_arr: Sequence[Tensor] | None = None,
        paged_kv_indices_buf_arr: Sequence[Tensor] | None = None,
        paged_kv_last_page_len_buf_arr: Sequence[Tensor] | None = None,
    ) -> None:
        if num_levels < 1:
            raise InputError(f"num_levels must be 1 or more, not {num_levels}")
        lists = (
            qo_indptr_buf_arr,
            paged_kv_indptr_buf_arr,
            paged_kv_indices_buf_arr,
            paged_kv_last_page_len_buf_arr,
        )
        self._levels = [
            BatchPrefillWithPagedKVCacheWrapper(float_workspace_buffer, kv_layout, use_cuda_graph, *buffers)
            for buffers in _by_level(
                num_levels, *([None] * num_levels if each is None else each for each in lists)
            )
        ]

    @property
    def is_cuda_graph_enabled(self) -> bool:
        return self._levels[0].is_cuda_graph_enabled

    def reset_workspace_buffer(
        self, float_workspace_buffer: Tensor, int_workspace_buffers: Sequence[Tensor]
    ) -> None:
        for level, buffer in _by_level(len(self._levels), self._levels, int_workspace_buffers):
            level.reset_workspace_buffer(float_workspace_buffer, buffer)

    def plan(
        self,
        qo_indptr_arr: Sequence[Tensor],
        paged_kv_indptr_arr: Sequence[Tensor],
        paged_kv_indices_arr: Sequence[Tensor],
        paged_kv_last_page_len: Sequence[Tensor],
        num_qo_heads: int,
        num_kv_heads: int,
        head_dim: int,
        page_size: int,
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
    ) -> None:
        lists = qo_indptr_arr, paged_kv_indptr_arr, paged_kv_indices_arr, paged_kv_last_page_len
        for level, *tensors in _by_level(len(self._levels), self._levels, *lists):
            level.plan(
                *tensors, num_qo_heads, num_kv_heads, head_dim, page_size, causal=causal and level is self._levels[-1],
                pos_encoding_mode=pos_encoding_mode, sm_scale=sm_scale, window_left=window_left,
                logits_soft_cap=logits_soft_cap, rope_scale=rope_scale, rope_theta=rope_theta,
                q_data_type=q_data_type, kv_data_type=kv_data_type,
            )  # fmt: skip

    begin_forward = plan

    def run(self, q: Tensor, paged_kv_cache: Cache) -> Tensor:
        states = [level.run(q, paged_kv_cache, return_lse=True) for level in self._levels]
        return _merged(*map(torch.stack, zip(*states, strict=True)))[0]

    forward = run


class _SharedPrefix:
    """The earlier form, of two levels. The prefix is not paged."""

    def __init__(self, float_workspace_buffer: Tensor, kv_layout: str = "NHD") -> None:
        self._own = BatchPrefillWithPagedKVCacheWrapper(float_workspace_buffer, kv_layout)
        self._kv_layout = kv_layout

    def reset_workspace_buffer(self, float_workspace_buffer: Tensor, int_workspace_buffer: Tensor) -> None:
        self._own.reset_workspace_buffer(float_workspace_buffer, int_workspace_buffer)

    def end_forward(self) -> None:
        """Does nothing, as upstream's does."""

    def _attend(
        self, q: Tensor, k: Tensor, v: Tensor, cache: Cache, causal: bool, scale: float | None
    ) -> Tensor:
        own = self._own.forward_return_lse(q, cache, causal, sm_scale=scale)
        shared = single_prefill_with_kv_cache(
            q, k, v, kv_layout=self._kv_layout, sm_scale=scale, return_lse=True
        )
        return merge_state(*shared, *own)[0]


class BatchDecodeWithSharedPrefixPagedKVCacheWrapper(_SharedPrefix):
    def begin_forward(
        self,
        unique_kv_indptr: Tensor,
        unique_kv_indices: Tensor,
        unique_kv_last_page_len: Tensor,
        num_qo_heads: int,
        num_kv_heads: int,
        head_dim: int,
        page_size: int,
        data_type: DType = "float16",
    ) -> None:
        queries = torch.arange(len(unique_kv_indptr), device="cpu")
        pages = unique_kv_indptr, unique_kv_indices, unique_kv_last_page_len
        self._own.plan(
            queries, *pages, num_qo_heads, num_kv_heads, head_dim, page_size, q_data_type=data_type
        )

    def forward(self, q: Tensor, k_shared: Tensor, v_shared: Tensor, unique_kv_cache: Cache) -> Tensor:
        return self._attend(q, k_shared, v_shared, unique_kv_cache, False, None)


class BatchPrefillWithSharedPrefixPagedKVCacheWrapper(_SharedPrefix):
    def begin_forward(
        self,
        qo_indptr: Tensor,
        paged_kv_indptr: Tensor,
        paged_kv_indices: Tensor,
        paged_kv_last_page_len: Tensor,
        num_qo_heads: int,
        num_kv_heads: int,
        head_dim: int,
        page_size: int,
    ) -> None:
        pages = paged_kv_indptr, paged_kv_indices, paged_kv_last_page_len
        self._own.plan(qo_indptr, *pages, num_qo_heads, num_kv_heads, head_dim, page_size)

    def forward(
        self,
        q: Tensor,
        k_shared: Tensor,
        v_shared: Tensor,
        unique_kv_cache: Cache,
        causal: bool = False,
        use_fp16_qk_reduction: bool = False,
        sm_scale: float | None = None,
        rope_scale: float | None = None,
        rope_theta: float | None = None,
    ) -> Tensor:
        """As in upstream's, nothing is rotated, whatever `rope_scale` and `rope_theta` are."""
        return self._attend(q, k_shared, v_shared, unique_kv_cache, causal, sm_scale)


def _by_level(levels: int, *lists: Sequence[Any]) -> list[tuple[Any, ...]]:
    if any(len(each) != levels for each in lists):
        raise InputError(f"each list must have one item for each of the {levels} levels")
    return list(zip(*lists, strict=True))
