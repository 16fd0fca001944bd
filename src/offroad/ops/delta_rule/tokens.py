"""Gathers the delta rule's tokens for the portable back end, with their gates worked out."""

import torch
from torch import Tensor

from offroad.ops._indexing import spread
from offroad.ops.delta_rule.call import Call
from offroad.ops.delta_rule.gates import log_decay, unit_length


class Tokens:
    """The tokens of an unpacked call, numbered as if laid end to end."""

    def __init__(self, call: Call) -> None:
        self.call = call
        self.count = call.q.shape[0] * call.q.shape[1]
        self.group = call.value_shape[2] // call.q.shape[2]
        plain_beta = call.beta is None or call.beta.dim() == 3
        self.can_chunk = plain_beta and call.g_key is None and call.g_value is None

    def _gather(self, x: Tensor | None, rows: Tensor, used: Tensor) -> Tensor:
        assert x is not None
        rows = rows.clamp(max=self.count - 1)
        taken = x[0, rows] if x.shape[0] == 1 else x[rows // x.shape[1], rows % x.shape[1]]
        return torch.where(spread(used, taken), taken, 0).float()  # padding may hold NaN

    def take(self, rows: Tensor, used: Tensor, by_value_head: bool = False) -> tuple[Tensor, ...]:
        """fp32 q (scaled), k, v, g and beta, each (*rows, heads, dim or 1). Unused rows change no state."""
        call = self.call
        q, k, v = (self._gather(x, rows, used) for x in (call.q, call.k, call.v))
        if call.l2norm:
            q, k = unit_length(q), unit_length(k)
        q = q * (call.dim_k**-0.5 if call.scale is None else call.scale)
        if by_value_head and self.group > 1:
            q, k = (x[..., None, :].expand(*x.shape[:-1], self.group, -1).flatten(-3, -2) for x in (q, k))

        g = v.new_zeros(v.shape[:-1])
        if call.g is not None:
            raw = self._gather(call.g, rows, used)
            g = log_decay(raw, call.A_log, call.dt_bias, call.softplus_beta, call.softplus_threshold)
            g = torch.where(used[..., None], g, 0)
        beta = torch.ones_like(g) if call.beta is None else self._gather(call.beta, rows, used)
        beta = (beta.sigmoid() if call.beta_sigmoid else beta) * call.beta_scale
        return q, k, v, g[..., None], spread(beta, v)

    def decay(self, g: Tensor, rows: Tensor, used: Tensor) -> Tensor:
        """What one token multiplies each (heads, K, V) state by."""
        g = g[..., None]
        if self.call.g_key is not None:
            g = g + self._gather(self.call.g_key, rows, used)[..., None]
        if self.call.g_value is not None:
            g = g + self._gather(self.call.g_value, rows, used)[..., None, :]
        return g.exp()
