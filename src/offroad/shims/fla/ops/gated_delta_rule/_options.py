"""The options that fla's two forms of the rule share."""

import warnings
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from offroad.base.errors import InputError
from offroad.catalog import versions

NAMES = "state=initial_state g_key=gk g_value=gv beta_sigmoid=use_beta_sigmoid_in_kernel"

# Parameters of older releases, which now arrive in **kwargs.
OLDER_KEYWORDS = ("head_first", "transpose_state_layout")


def check_layout(kwargs: Mapping[str, Any]) -> None:
    if kwargs.get("head_first"):
        raise InputError("head_first is not supported: tensors are (batch, tokens, heads, dim)")


def is_v_first(state_v_first: bool, kwargs: Mapping[str, Any]) -> bool:
    """Reads the older keywords. Upstream gives no meaning to others, and callers pass on all of their own."""
    check_layout(kwargs)
    if state_v_first and "transpose_state_layout" in kwargs:
        raise InputError("state_v_first cannot be combined with its old name, transpose_state_layout")
    if "transpose_state_layout" not in kwargs:
        return state_v_first
    if not torch.compiler.is_compiling() and not versions.is_before("fla-core", 0, 5, 1):
        warnings.warn("transpose_state_layout is now called state_v_first", DeprecationWarning, stacklevel=3)
    return kwargs["transpose_state_layout"]


def gate_parameters(
    use_gate: bool, A_log: Tensor | None, dt_bias: Tensor | None
) -> tuple[Tensor | None, Tensor | None]:
    if use_gate and A_log is None:
        raise InputError("use_gate_in_kernel needs A_log")
    return (A_log, dt_bias) if use_gate else (None, None)


def beta_scale(allow_neg_eigval: bool, use_beta_sigmoid: bool) -> float:
    if allow_neg_eigval and not use_beta_sigmoid:
        raise InputError("allow_neg_eigval needs use_beta_sigmoid_in_kernel")
    return 2.0 if allow_neg_eigval else 1.0
