"""The state space scan of Mamba and Mamba-2, and its decode step."""

import math

from torch import Tensor

from offroad.ops._dispatch import Op
from offroad.ops.ssm import native, portable, validate
from offroad.ops.ssm.call import Call, empty_results, written

__all__ = ["ssm"]

_op = Op(
    name="ssm",
    call_type=Call,
    outputs=3,
    check_shapes=validate.check_shapes,
    check_values=validate.check_values,
    empty_results=empty_results,
    portable=portable.run,
    native=native.kernel,
    writable=("state",),
    written=written,
)


def ssm(
    x: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    *,
    D: Tensor | None = None,
    z: Tensor | None = None,
    dt_bias: Tensor | None = None,
    softplus: bool = False,
    dt_limit: tuple[float, float] = (-math.inf, math.inf),
    seq_idx: Tensor | None = None,
    state: Tensor | None = None,
    slots: Tensor | None = None,
    update: bool = False,
    return_state: bool = False,
    ends: Tensor | None = None,
    tokens_last: bool = False,
    _names: str = "",
) -> tuple[Tensor, Tensor | None, Tensor | None]:
    """Scan `x` (batch, tokens, heads, channels). Returns (out, last state or None, states at `ends` or None).

    For each channel and token, with a state h: h = exp(dt * A) * h + dt * x * B;
    out = (C @ h + D * x) * silu(z). docs/ops.md describes every argument.
    """
    dt_min, dt_max = dt_limit
    fields = (
        x, dt, A, B, C, D, z, dt_bias, state, slots, seq_idx, ends, float(dt_min), float(dt_max),
        bool(softplus), bool(update), bool(return_state), bool(tokens_last), _names,
    )  # fmt: skip
    out, last, picked = _op(tuple.__new__(Call, fields))
    return out, last if return_state else None, None if ends is None else picked
