"""Mamba-3's scan with several inputs and outputs. `chunk_size` tunes upstream's kernel, and changes no result."""

from typing import Any

import torch
from torch import Tensor

from offroad.base.errors import InputError
from offroad.shims import _mamba3

__all__ = KERNELS = ["mamba3_mimo"]


def mamba3_mimo(
    Q: Tensor,
    K: Tensor,
    V: Tensor,
    ADT: Tensor,
    DT: Tensor,
    Trap: Tensor,
    Q_bias: Tensor,
    K_bias: Tensor,
    MIMO_V: Tensor,
    MIMO_Z: Tensor | None,
    MIMO_Out: Tensor | None,
    Angles: Tensor,
    D: Tensor | None,
    Z: Tensor | None,
    chunk_size: int,
    rotary_dim_divisor: int,
    dtype: torch.dtype,
    return_state: bool = False,
    cu_seqlens: Tensor | None = None,
) -> Any:
    if rotary_dim_divisor not in (2, 4) or Angles.shape[-1] != Q.shape[-1] // rotary_dim_divisor:
        raise InputError(
            f"rotary_dim_divisor must be 2 or 4, and divide Q's {Q.shape[-1]} items into the {Angles.shape[-1]} angles"
        )
    call = _mamba3.Call(
        Q, K, V, ADT, DT, Trap, Q_bias, K_bias, Angles, D, Z, MIMO_V=MIMO_V, MIMO_Z=MIMO_Z, MIMO_Out=MIMO_Out
    )
    y, (angle, state, k, v) = _mamba3.run(call, cu_seqlens, pairwise=False)
    return (y.to(dtype), angle, state, k.to(dtype), v) if return_state else y.to(dtype)
