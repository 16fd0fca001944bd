"""fla's measure of a kernel's error."""

import warnings

from torch import Tensor

from offroad.shims.fla.utils.env import FLA_CI_ENV

__all__ = ["assert_close", "get_abs_err", "get_err_ratio"]


def _rms(x: Tensor) -> float:
    return x.detach().square().mean().sqrt().item()


def get_abs_err(x: Tensor, y: Tensor) -> float:
    return (x - y).detach().abs().max().item()


def get_err_ratio(x: Tensor, y: Tensor) -> float:
    return _rms(x - y) / (_rms(x) + 1e-8)


def assert_close(
    prefix: str, ref: Tensor, tri: Tensor, ratio: float, warning: bool = False, err_atol: float = 1e-6
) -> None:
    """Passes if no item is off by more than `err_atol`, or the RMS error is under `ratio` of the RMS of `ref`."""
    worst, share = get_abs_err(ref, tri), get_err_ratio(ref, tri)
    if worst <= err_atol or share < ratio:
        return
    message = f"{prefix}: off by up to {worst:.6f}, a ratio of {share:.6f} where {ratio} is allowed"
    is_lenient = warning or (FLA_CI_ENV and (share < 0.01 or worst <= 0.3))
    if not is_lenient or ref.isnan().any() or tri.isnan().any():
        raise AssertionError(message)
    warnings.warn(message, stacklevel=2)
