"""The linear op in torch, for any device. Weights that it has no kernel for are widened some rows at a time."""

import torch
from torch import Tensor
from torch.nn import functional

from offroad.ops._modes import in_transform, needing_gradients
from offroad.ops.linear import packed
from offroad.ops.linear.call import Call, empty_results, split_rows
from offroad.ops.linear.rounding import Quantized

_ITEMS_AT_ONCE = {"cpu": 1 << 19}  # sized for its caches
_ITEMS_AT_ONCE_ELSEWHERE = 1 << 25


def run(call: Call) -> tuple[Tensor]:
    if call.offsets is not None:
        return (_run_experts(call),)
    is_plain = call.multipliers is not None and not (needing_gradients(call) or in_transform())
    if is_plain and (weight := packed.int4_of(call)):
        return (weight.linear(call.x, call.bias, call.gate),)
    return _run_as_stored(call)


def _run_as_stored(call: Call) -> tuple[Tensor]:
    x, weight, bias = packed.gated(call.x, call.gate), call.weight, call.bias
    dtype = call.dtype or x.dtype
    if x.dtype == weight.dtype == dtype and (bias is None or bias.dtype == dtype):
        return (functional.linear(x, weight, bias),)
    if packed.takes_int8(call) and not (needing_gradients(call) or in_transform()):
        return (packed.finished(packed.int8_product(x, call), bias, dtype),)

    # Most CPUs multiply halves slowly. Elsewhere, int8 weights go at the speed of the precision asked for.
    precision = x.dtype if call.scales is not None and x.dtype == dtype and not x.is_cpu else torch.float32
    x = x.to(precision)
    step = max(_ITEMS_AT_ONCE.get(x.device.type, _ITEMS_AT_ONCE_ELSEWHERE) // x.shape[1], 1)
    starts = range(0, max(weight.shape[0], 1), step)
    y = torch.cat([x @ _widened(call, slice(first, first + step), precision).T for first in starts], 1)
    return (packed.finished(y, bias, dtype),)


def _widened(call: Call, rows: slice, precision: torch.dtype) -> Tensor:
    if call.scales is None:
        return call.weight[rows].to(precision)
    shape = (call.weight.shape[0], call.x.shape[1])
    return Quantized(call.weight, call.scales, call.multipliers, shape)._values(rows, precision)


def _run_experts(call: Call) -> Tensor:
    y = empty_results(call)[0].zero_()
    for expert, rows in enumerate(split_rows(call)):
        if rows.stop > rows.start:
            y[rows] = _run_as_stored(call.of_expert(expert, rows))[0]
    return y
