"""The linear op in torch, for any device. Weights are widened some rows at a time."""

import torch
from torch import Tensor
from torch.nn import functional

from offroad.ops.linear.call import BUNDLE, GROUP, GROUPS, Call

_ITEMS_AT_ONCE = {"cpu": 1 << 19}  # sized for its caches
_ITEMS_AT_ONCE_ELSEWHERE = 1 << 25


def run(call: Call) -> tuple[Tensor]:
    x, weight, bias = call.x, call.weight, call.bias
    if call.gate is not None:
        x = (x * functional.silu(call.gate.float())).to(x.dtype)
    dtype = call.dtype or x.dtype
    if x.dtype == weight.dtype == dtype and (bias is None or bias.dtype == dtype):
        return (functional.linear(x, weight, bias),)

    # Most CPUs multiply halves slowly. Elsewhere, int8 weights go at the speed of the precision asked for.
    precision = x.dtype if call.scales is not None and x.dtype == dtype and not x.is_cpu else torch.float32
    x = x.to(precision)
    step = max(_ITEMS_AT_ONCE.get(x.device.type, _ITEMS_AT_ONCE_ELSEWHERE) // x.shape[1], 1)
    starts = range(0, max(weight.shape[0], 1), step)
    y = torch.cat([x @ _widened(call, slice(first, first + step), precision).T for first in starts], 1)
    return ((y if bias is None else y + bias).to(dtype),)


def _widened(call: Call, rows: slice, precision: torch.dtype) -> Tensor:
    values = call.weight[rows].float()
    if call.multipliers is not None:
        words = values.unflatten(1, (values.shape[1] * 2 // BUNDLE, GROUP // 8, GROUPS, 4))
        pairs = words.transpose(2, 3).flatten(1) % 256
        codes = torch.stack([pairs % 16, (pairs / 16).floor()], 2).flatten(1) - 8
        codes = codes.unflatten(1, (call.multipliers.shape[1], GROUP))
        values = (codes * call.multipliers[rows, :, None]).flatten(1)[:, : call.x.shape[1]]
    return (values if call.scales is None else values * call.scales[rows, None]).to(precision)
