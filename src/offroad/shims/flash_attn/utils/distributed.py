"""The collectives that copies of FlashAttention's layers import. Each splits or joins the first axis."""

from typing import Any

import torch
from torch import Tensor, distributed

from offroad.base.errors import InputError

__all__ = [
    "all_gather",
    "all_gather_raw",
    "all_reduce",
    "all_reduce_raw",
    "get_dim_for_local_rank",
    "reduce_scatter",
    "reduce_scatter_raw",
]


def all_gather_raw(input_: Tensor, process_group: Any, async_op: bool = False) -> tuple[Tensor, Any]:
    out = input_.new_empty(distributed.get_world_size(process_group) * len(input_), *input_.shape[1:])
    return out, distributed.all_gather_into_tensor(out, input_.contiguous(), process_group, async_op)


def reduce_scatter_raw(input_: Tensor, process_group: Any, async_op: bool = False) -> tuple[Tensor, Any]:
    rows, rest = divmod(len(input_), ranks := distributed.get_world_size(process_group))
    if rest:
        raise InputError(f"{len(input_)} rows cannot be shared among {ranks} ranks")
    out = input_.new_empty(rows, *input_.shape[1:])
    return out, distributed.reduce_scatter_tensor(
        out, input_.contiguous(), group=process_group, async_op=async_op
    )


def all_reduce_raw(input_: Tensor, process_group: Any, async_op: bool = False) -> tuple[Tensor, Any]:
    """In place, if `input_` is contiguous."""
    out = input_.contiguous()
    return out, distributed.all_reduce(out, group=process_group, async_op=async_op)


class _Collective(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, group: Any, there: Any, back: Any) -> Tensor:
        ctx.group, ctx.back = group, back
        return there(x, group)[0]

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        return grad if ctx.back is None else ctx.back(grad, ctx.group)[0], None, None, None


def all_gather(input_: Tensor, process_group: Any) -> Tensor:
    return _Collective.apply(input_, process_group, all_gather_raw, reduce_scatter_raw)


def reduce_scatter(input_: Tensor, process_group: Any) -> Tensor:
    return _Collective.apply(input_, process_group, reduce_scatter_raw, all_gather_raw)


def all_reduce(input_: Tensor, process_group: Any) -> Tensor:
    return _Collective.apply(input_, process_group, all_reduce_raw, None)


def get_dim_for_local_rank(dim: int, world_size: int, local_rank: int, multiple_of: int = 1) -> int:
    """This rank's share of `dim`. The first ranks take what is left over."""
    return len(range(local_rank, dim // multiple_of, world_size)) * multiple_of
