"""Norms in torch, for any device."""

import torch
from torch import Tensor

from offroad.ops.norm.call import Call


def run(call: Call) -> tuple[Tensor, Tensor | None]:
    x = call.x.float() if call.residual is None else call.x.float() + call.residual
    total = None
    if call.sum_dtype is not None:
        total = x.to(call.sum_dtype, copy=True, memory_format=torch.contiguous_format)
    gate = None
    if call.gate is not None:
        gate = (
            call.gate.float().sigmoid() if call.sigmoid_gate else torch.nn.functional.silu(call.gate.float())
        )
    if gate is not None and call.gate_first:
        x = x * gate

    groups = x.unflatten(
        -1, (x.shape[-1] // (call.group_size or x.shape[-1]), call.group_size or x.shape[-1])
    )
    if call.centered:
        groups = groups - groups.mean(-1, keepdim=True)
    squares = groups.square().sum(-1, keepdim=True) if call.l2 else groups.square().mean(-1, keepdim=True)
    y = (groups * torch.rsqrt(squares + call.eps)).flatten(-2)
    if call.weight is not None:
        y = y * call.weight
    if call.bias is not None:
        y = y + call.bias
    if gate is not None and not call.gate_first:
        y = y * gate
    return y.to(call.dtype or call.x.dtype).contiguous(), total
