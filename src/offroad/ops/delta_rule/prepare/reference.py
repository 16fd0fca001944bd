"""The preparing step in float64."""

from torch import Tensor

from offroad.ops.delta_rule.prepare.call import Call


def run(call: Call) -> tuple[Tensor, ...]:
    q, k, v = (part.double() for part in call.split())
    if call.l2norm:
        q, k = (x / (x.square().sum(-1, keepdim=True) + 1e-6).sqrt() for x in (q, k))
    g = -call.A_log.double().exp() * (call.a.double() + call.dt_bias.double()).exp().log1p()
    return q, k, v, g.exp() if call.g_exp else g, call.b.double().sigmoid() * call.beta_scale
