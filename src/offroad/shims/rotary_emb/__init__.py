"""The compiled module of flash-attn's `csrc/rotary`."""

import torch
from torch import Tensor

from offroad.base.errors import InputError
from offroad.ops._checks import FLOATS
from offroad.shims._common import check_out, overwrite

__all__ = KERNELS = ["apply_rotary"]


def apply_rotary(
    x1: Tensor, x2: Tensor, cos: Tensor, sin: Tensor, out1: Tensor, out2: Tensor, conj: bool
) -> None:
    """Writes (x1 + i x2) (cos + i sin), or that with -sin. The angles broadcast, so they are not a table."""
    for name, x in {"x1": x1, "x2": x2, "cos": cos, "sin": sin}.items():
        if not isinstance(x, Tensor) or x.dtype not in (*FLOATS, torch.float64):
            raise InputError(
                f"{name} must be a tensor of floats, not {getattr(x, 'dtype', type(x).__name__)}"
            )
    if x1.shape != x2.shape or cos.shape != sin.shape:
        shapes = ", ".join(str(tuple(x.shape)) for x in (x1, x2, cos, sin))
        raise InputError(f"x1 and x2 must have one shape, and so must cos and sin, not {shapes}")
    wide = torch.promote_types(x1.dtype, torch.float32)
    cos, sin = cos.to(wide), sin.to(wide)
    sign = -1 if conj else 1
    # Both come before either write, since the outputs are usually the inputs.
    real = torch.addcmul(x1 * cos, x2, sin, value=-sign)
    imaginary = torch.addcmul(x2 * cos, x1, sin, value=sign)
    check_out("out1", out1, real.shape, x1.dtype, x1.device)
    check_out("out2", out2, real.shape, x1.dtype, x1.device)
    overwrite(out1, real)
    overwrite(out2, imaginary)
