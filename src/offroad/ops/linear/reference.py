"""The linear op in float64."""

import torch
from torch import Tensor

from offroad.ops.linear.call import BLOCK, BUNDLE, GROUP, GROUPS, Call, is_int4, is_int6, split_rows


def run(call: Call) -> tuple[Tensor]:
    if call.offsets is not None:
        y = call.x.new_zeros((len(call.x), call.weight.shape[1]), dtype=torch.float64)
        for expert, rows in enumerate(split_rows(call)):
            y[rows] = run(call.of_expert(expert, rows))[0]
        return (y,)
    weight = call.weight.double()
    item = torch.arange(call.x.shape[1], device="cpu")
    if is_int6(call.weight, call.multipliers, len(item)):
        block, place = item // BLOCK * 48, item % BLOCK
        byte, halves = (call.weight.long()[:, block + at] for at in (place % 32, 32 + place % 16))
        upper = ((halves >> (place // 48 * 4) & 15) ^ 8) - 8
        weight = torch.where(place < 32, byte >> 2, upper * 4 + (byte & 3)).double()
    if call.multipliers is not None and not is_int4(call.multipliers):
        weight = weight * ((call.multipliers[:, item // BLOCK] >> (item % 2 * 16 + item % 8 // 2 * 4)) & 15)
    elif call.multipliers is not None:
        word = item // BUNDLE * (BUNDLE // 8) + item % GROUP // 8 * GROUPS + item % BUNDLE // GROUP
        code = (call.weight.long()[:, 4 * word + item % 8 // 2] >> (item % 2 * 4)) & 15
        weight = ((code - 8) * call.multipliers[:, item // GROUP]).double()
    if call.scales is not None:
        weight = weight * call.scales.double()[:, None]
    x = call.x.double() * (1 if call.gate is None else call.gate.double() * call.gate.double().sigmoid())
    return (x @ weight.T + (0 if call.bias is None else call.bias.double()),)
