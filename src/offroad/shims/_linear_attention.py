"""Linear attention on the delta rule's op: the state decays and gains outer(k, v), and nothing is erased."""

from typing import Any

from torch import Tensor

from offroad.base.errors import InputError
from offroad.ops.delta_rule import delta_rule

# The delta rule adds outer(k, beta * (v - k @ S)). With beta this power of two and v divided by it,
# what it adds is exact, and what it erases is far below fp32's rounding.
_BETA = 2.0**-60


def accumulate(
    q: Tensor, k: Tensor, v: Tensor, g: Tensor | None, **options: Any
) -> tuple[Tensor, Tensor | None]:
    """The options are those of `delta_rule`. The result has q's dtype."""
    if v.dim() != 4:
        raise InputError(f"v must have shape (batch, tokens, heads, dim), not {tuple(v.shape)}")
    values = v.float() / _BETA
    out, state = delta_rule(q.float(), k.float(), values, g, values.new_full(v.shape[:3], _BETA), **options)
    return out.to(q.dtype), state
