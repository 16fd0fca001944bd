"""The preparing step in torch, for any device."""

import torch
from torch import Tensor

from offroad.ops.delta_rule.gates import log_decay, unit_length
from offroad.ops.delta_rule.prepare.call import Call


def run(call: Call) -> tuple[Tensor, ...]:
    q, k, v = call.split()
    if call.l2norm:
        q, k = unit_length(q), unit_length(k)
    g = log_decay(call.a, call.A_log, call.dt_bias)
    fresh = (x.to(v.dtype, copy=True, memory_format=torch.contiguous_format) for x in (q, k, v))
    return (
        *fresh,
        (g.exp() if call.g_exp else g).contiguous(),
        (call.b.float().sigmoid() * call.beta_scale).contiguous(),
    )
