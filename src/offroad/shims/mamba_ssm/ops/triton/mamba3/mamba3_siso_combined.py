"""Mamba-3's scan. `chunk_size` tunes upstream's kernel, and changes no result."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from offroad.shims._mamba3 import Call
from offroad.shims.mamba_ssm.ops.triton.mamba3._siso import siso

__all__ = KERNELS = ["mamba3_siso_combined"]


def mamba3_siso_combined(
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
    chunk_size: int = 64,
    return_final_states: bool = False,
    cu_seqlens: Tensor | None = None,
) -> Any:
    """As upstream's does, it rounds its inputs to bf16 and returns that."""
    Q, K, V, Trap, Angles = (x.bfloat16() for x in (Q, K, V, Trap, Angles))
    call = Call(Q, K, V, ADT, DT, Trap, Q_bias, K_bias, Angles, D, None if Z is None else Z.bfloat16())
    y, states = siso(call, Input_States, cu_seqlens)
    return (y, *states) if return_final_states else y
