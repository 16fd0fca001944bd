"""Mamba-3's decode step on keys that are turned already, which copies of its layer call."""

from torch import Tensor

from offroad.shims import _mamba3
from offroad.shims._common import check_out, overwrite
from offroad.shims._conv import check_rank
from offroad.shims._sequences import Sequences

__all__ = KERNELS = ["mamba3_step_fn"]


def mamba3_step_fn(
    state: Tensor,
    Bstate: Tensor,
    Xstate: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    D: Tensor,
    x: Tensor,
    dt: Tensor,
    trap: Tensor,
    xproj: Tensor,
    outproj: Tensor | None = None,
    state_out: Tensor | None = None,
    out: Tensor | None = None,
    z: Tensor | None = None,
    zproj: Tensor | None = None,
    tile_D: int = 64,
    num_warps: int = 2,
) -> None:
    """Writes `out`, and `state_out` or else `state`. `tile_D` and `num_warps` tune upstream's kernel."""
    check_rank("x", x, 3, "batch, heads, dim")
    check_rank("B", B, 4, "batch, rank, heads, state size")
    check_rank("out", out, 4 if outproj is None else 3, f"batch, {'rank, ' * (outproj is None)}heads, dim")
    assert out is not None
    to_x, to_z, to_out = (None if w is None else w.transpose(0, 1) for w in (xproj, zproj, outproj))
    v, target = _mamba3.by_rank(x, to_x), state if state_out is None else state_out
    inputs = (each.float()[:, None] for each in (C, B, v, A.float() * dt, dt, trap))
    q, k, values, decay, step, share = inputs
    past = state, Bstate, _mamba3.by_rank(Xstate, to_x)
    y, new = _mamba3.scan(Sequences(values, None), q, k, values, decay, step, share, past)
    y = _mamba3.finished(y[:, 0], v, D, None if z is None else _mamba3.by_rank(z, to_z), to_out)
    check_out("out", out, y.shape, out.dtype, x.device)
    check_out("state_out", target, new.shape, target.dtype, x.device)
    overwrite(out, y)
    overwrite(target, new)
