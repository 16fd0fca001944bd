"""Norms, a group at a time, in float64."""

import torch
from torch import Tensor

from offroad.ops.norm.call import Call


def run(call: Call) -> tuple[Tensor, Tensor | None]:
    total = call.x.double() + (0 if call.residual is None else call.residual.double())
    gate: Tensor | int = 1
    if call.gate is not None:
        gate = call.gate.double().sigmoid() * (1 if call.sigmoid_gate else call.gate.double())
    groups = []
    for group in (total * gate if call.gate_first else total).split(call.group_size or total.shape[-1], -1):
        spread = group - group.mean(-1, keepdim=True) if call.centered else group
        squares = spread.square().sum(-1, keepdim=True) / (1 if call.l2 else group.shape[-1])
        groups.append(spread / (squares + call.eps).sqrt())
    y = torch.cat(groups, -1) * (1 if call.weight is None else call.weight.double())
    y = y + (0 if call.bias is None else call.bias.double())
    return y if call.gate_first else y * gate, None if call.sum_dtype is None else total
