"""Mamba-3 with one input and one output, as the form with ranks."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from offroad.shims import _mamba3
from offroad.shims._conv import check_rank


def siso(
    call: _mamba3.Call, states: Sequence[Any] | None, cu_seqlens: Tensor | None
) -> tuple[Tensor, tuple[Tensor, ...]]:
    """The call's tensors have no axis for the ranks, and nor have the states."""
    for name, x in (("Q", call.Q), ("K", call.K)):
        check_rank(name, x, 4, "batch, tokens, groups, state size")
    angle, state, k, v = states or [None] * 4
    call = call._replace(
        Q=call.Q[:, :, None], K=call.K[:, :, None], Q_bias=call.Q_bias[:, None], K_bias=call.K_bias[:, None],
        angle_state=angle, ssm_state=state, k_state=None if k is None else k[:, None], v_state=v,
    )  # fmt: skip
    y, (angle, state, k, v) = _mamba3.run(call, cu_seqlens, pairwise=True)
    return y[:, :, 0].to(call.V.dtype), (angle, state, k[:, 0], v)
