"""Merging attention over separate sets of keys, and batches that share a prefix. A state is a result and its LSE."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from offroad.base.errors import InputError
from offroad.ops._indexing import spread
from offroad.shims._common import overwrite
from offroad.shims.flashinfer._masked import merged
from offroad.shims.flashinfer._tensors import Cache, check, check_writable
from offroad.shims.flashinfer._wrapper import DType
from offroad.shims.flashinfer.prefill import BatchPrefillWithPagedKVCacheWrapper

__all__ = ["MultiLevelCascadeAttentionWrapper", "merge_state", "merge_state_in_place", "merge_states"]
KERNELS, STATEFUL = __all__[1:], __all__[:1]

_State = tuple[Tensor, Tensor]


def _merged(v: Tensor, s: Tensor) -> _State:
    values, lse = merged(v.float(), s.float() * math.log(2))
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
            BatchPrefillWithPagedKVCacheWrapper(float_workspace_buffer, kv_layout, use_cuda_graph, *buffers)  # type: ignore[arg-type]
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


def _by_level(levels: int, *lists: Sequence[Any]) -> list[tuple[Any, ...]]:
    if any(len(each) != levels for each in lists):
        raise InputError(f"each list must have one item for each of the {levels} levels")
    return list(zip(*lists, strict=True))
