"""Mamba-3's decode step. It returns new states, and changes none."""

from collections.abc import Sequence

from torch import Tensor

from offroad.shims._conv import check_rank
from offroad.shims._mamba3 import Call
from offroad.shims.mamba_ssm.ops.triton.mamba3._siso import siso

__all__ = KERNELS = ["mamba3_siso_step"]


def mamba3_siso_step(
    Q: Tensor,
    K: Tensor,
    V: Tensor,
    ADT: Tensor,
    DT: Tensor,
    Trap: Tensor,
    Q_bias: Tensor,
    K_bias: Tensor,
    Angles: Tensor,
    D: Tensor | None = None,
    Z: Tensor | None = None,
    Input_States: Sequence[Tensor] | None = None,
) -> tuple[Tensor, tuple[Tensor, ...]]:
    check_rank("Q", Q, 3, "batch, groups, state size")
    call = Call(
        Q[:, None], K[:, None], V[:, None], ADT[..., None], DT[..., None], Trap[..., None], Q_bias, K_bias,
        Angles[:, None], D, None if Z is None else Z[:, None],
    )  # fmt: skip
    y, states = siso(call, Input_States, None)
    return y[:, 0], states
