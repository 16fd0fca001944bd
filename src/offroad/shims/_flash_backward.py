"""Attention's gradients for a caller that keeps its own `out` and LSE, and merges parts of the keys."""

import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from offroad.base.errors import InputError
from offroad.shims._common import check_out, overwrite


def differentiate(
    attend: Callable[..., tuple[Tensor, Tensor | None]],
    dout: Tensor,
    qkv: Sequence[Tensor],
    out: Tensor,
    softmax_lse: Tensor,
    targets: Sequence[Tensor | None],
) -> Tensor:
    """Write the gradients of q, k and v to `targets`, and return the sum of dout * out in each row.

    In ring attention, `out` and `softmax_lse` cover more keys than these, so both must be used as given.
    """
    for name, target, like in zip(("dq", "dk", "dv"), targets, qkv, strict=True):
        if target is not None:
            check_out(name, target, like.shape, like.dtype, like.device)
    leaves = [tensor.detach().float().requires_grad_() for tensor in qkv]
    with torch.enable_grad():
        part, lse = attend(*leaves, return_lse=True)
        assert lse is not None
        for name, given, like in (
            ("dout", dout, part),
            ("out", out, part),
            ("softmax_lse", softmax_lse, lse),
        ):
            if given.shape != like.shape:
                raise InputError(f"{name} must have shape {tuple(like.shape)}, not {tuple(given.shape)}")
        dout = dout.detach().float()
        row_sums = (dout * out.detach()).sum(-1).mT
        # These keys' share of each row's softmax; a row with no key has none.
        share = torch.exp(lse - softmax_lse.detach().masked_fill(softmax_lse == -math.inf, math.inf))
        loss = (share * ((dout * part).sum(-1).mT - row_sums)).sum()
    gradients = torch.autograd.grad(loss, leaves, materialize_grads=True)
    for target, gradient in zip(targets, gradients, strict=True):
        if target is not None:
            overwrite(target, gradient)
    return row_sums
