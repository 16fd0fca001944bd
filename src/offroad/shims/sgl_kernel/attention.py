"""Joins attention over two sets of keys."""

import torch
from torch import Tensor

from offroad.base.errors import InputError
from offroad.shims._common import check_out, overwrite
from offroad.shims._flash import merge

__all__ = ["merge_state_v2"]


def merge_state_v2(
    v_a: Tensor,
    s_a: Tensor,
    v_b: Tensor,
    s_b: Tensor,
    v_merged: Tensor | None = None,
    s_merged: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Each s is a natural log-sum-exp, (tokens, heads). Either infinity marks a part without keys."""
    if not (v_a.shape == v_b.shape and s_a.shape == s_b.shape == v_a.shape[:-1]):
        raise InputError("v_a and v_b must have one shape, and s_a and s_b that shape without its last axis")
    if v_merged is not None:
        check_out("v_merged", v_merged, v_a.shape, v_a.dtype, v_a.device)
    if s_merged is not None:
        check_out("s_merged", s_merged, s_a.shape, torch.float32, s_a.device)
    merged, total = merge(torch.stack([v_a.float(), v_b.float()]), torch.stack([s_a.float(), s_b.float()]))
    return (
        merged.to(v_a.dtype) if v_merged is None else overwrite(v_merged, merged),
        total if s_merged is None else overwrite(s_merged, total),
    )
