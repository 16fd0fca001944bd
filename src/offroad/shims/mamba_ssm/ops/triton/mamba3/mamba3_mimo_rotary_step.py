"""Turns one token's queries and keys for Mamba-3's decode step."""

from torch import Tensor

from offroad.shims._common import overwrite
from offroad.shims._conv import check_rank
from offroad.shims._mamba3 import turn_of, turned

__all__ = KERNELS = ["apply_rotary_qk_inference_fwd"]


def apply_rotary_qk_inference_fwd(
    q: Tensor,
    k: Tensor,
    angle_state: Tensor,
    angle_proj: Tensor,
    dt: Tensor,
    bias_q: Tensor | None = None,
    bias_k: Tensor | None = None,
    inplace: bool = False,
    conjugate: bool = False,
    rotate_pairwise: bool = True,
) -> tuple[Tensor, ...]:
    """Returns q, k and the angles so far."""
    check_rank("q", q, 4, "batch, rank, heads, dim")
    angles = angle_state + turn_of(angle_proj, dt)
    by = (-angles if conjugate else angles)[:, None]
    results = [
        turned(x.float() + (0 if b is None else b), by, rotate_pairwise)
        for x, b in ((q, bias_q), (k, bias_k))
    ]
    pairs = zip((q, k, angle_state), (*results, angles), strict=True)
    return tuple(overwrite(old, new) if inplace else new.to(old.dtype) for old, new in pairs)
