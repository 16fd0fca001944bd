"""The decay of the gated delta rule. It is plain torch, so the fused form is its own reference."""

import torch
from torch import Tensor

from offroad.base.errors import InputError

__all__ = ["fused_gdn_gate", "gdn_gate_fwd", "naive_gdn_gate"]
KERNELS = ["fused_gdn_gate"]


def fused_gdn_gate(
    g: Tensor, A_log: Tensor, dt_bias: Tensor | None = None, output_dtype: torch.dtype = torch.float32
) -> Tensor:
    """The log decay, from raw g (..., heads)."""
    for name, x in (("A_log", A_log), ("dt_bias", dt_bias)):
        if x is not None and x.shape != g.shape[-1:]:
            raise InputError(f"{name} must have shape {tuple(g.shape[-1:])}, not {tuple(x.shape)}")
    g = g.float() if dt_bias is None else g.float() + dt_bias
    return (torch.nn.functional.softplus(g) * -A_log.float().exp()).to(output_dtype)


gdn_gate_fwd = naive_gdn_gate = fused_gdn_gate
