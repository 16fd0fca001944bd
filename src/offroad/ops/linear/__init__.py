"""A linear layer, with weights in any precision down to 4 bits."""

import torch
from torch import Tensor

from offroad.base.errors import InputError
from offroad.ops._dispatch import Op
from offroad.ops.linear import native, portable
from offroad.ops.linear.call import Call, check_shapes, empty_results, split_rows
from offroad.ops.linear.packed import Int4
from offroad.ops.linear.rounding import Quantized, quantize

__all__ = ["linear", "quantize"]

_op = Op(
    name="linear",
    call_type=Call,
    outputs=1,
    check_shapes=check_shapes,
    empty_results=empty_results,
    portable=portable.run,
    native=native.kernel,
    check_values=split_rows,
)


def linear(
    x: Tensor,
    weight: Tensor | Quantized | Int4,
    bias: Tensor | None = None,
    *,
    gate: Tensor | None = None,
    dtype: torch.dtype | None = None,
    steady: bool = False,
) -> Tensor:
    """`(x * silu(gate)) @ weight.T + bias`, in `dtype` or that of `x`.

    The weight may have another dtype, or come from `quantize`. With `steady`, the native back end gives a row
    the same bits in any batch, which is slower for many rows.
    """
    if not isinstance(x, Tensor) or x.dim() == 0:
        raise InputError("x must be a tensor of shape (..., depth)")
    if x.dim() != 2:
        if gate is not None and getattr(gate, "shape", None) != x.shape:
            raise InputError(f"gate must be a tensor of shape {tuple(x.shape)}")
        rows, gates = x[None].flatten(0, -2), None if gate is None else gate[None].flatten(0, -2)
        y = linear(rows, weight, bias, gate=gates, dtype=dtype, steady=steady)
        return y.view(*x.shape[:-1], y.shape[1])
    if isinstance(weight, Int4):
        return weight.linear(x, bias, gate, dtype)
    if not isinstance(weight, Quantized):
        return _op(Call(x, weight, None, None, bias, gate, dtype, bool(steady)))[0]
    if x.shape[1] != weight.shape[1]:
        raise InputError(f"x has a depth of {x.shape[1]}, but weight has shape {weight.shape}")
    return _op(Call(x, weight._codes, weight._scales, weight._multipliers, bias, gate, dtype, bool(steady)))[
        0
    ]


def _grouped(x: Tensor, weight: Tensor | Quantized, offsets: Tensor, bias: Tensor | None = None) -> Tensor:
    """Stacked experts: the rows of `x` up to `offsets[e]` meet expert `e`. Rows past the last offset give zeros.

    A float weight is (experts, outputs, depth), and a quantised one has experts * outputs rows.
    """
    if not isinstance(weight, Quantized):
        return _op(Call(x, weight, bias=bias, offsets=offsets))[0]
    experts = offsets.numel()
    if x.shape[-1] != weight.shape[1] or experts == 0 or weight.shape[0] % experts:
        raise InputError(f"weight of shape {weight.shape} is not {experts} experts of depth {x.shape[-1]}")
    return _op(Call(x, *weight._stacked(experts), bias, offsets=offsets))[0]
