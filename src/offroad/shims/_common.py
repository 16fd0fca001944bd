"""What the dialects share: refusing arguments, and writing into the caller's tensors."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from offroad.base.errors import InputError
from offroad.catalog import versions
from offroad.ops._checks import is_expanded
from offroad.ops._modes import is_watched


def refuse(**arguments: object) -> None:
    """Raise for each of these arguments that is set, that is, not None or False."""
    for name, value in arguments.items():
        if value is not None and value is not False:
            raise NotImplementedError(f"offroad does not support {name} in this function")


def check_out(name: str, out: Tensor, shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> None:
    """Check a caller's output tensor before the op runs, since the op may write a cache."""
    if not isinstance(out, Tensor):
        raise InputError(f"{name} must be a tensor, not {type(out).__name__}")
    if (tuple(out.shape), out.dtype, out.device) != (tuple(shape), dtype, device):
        raise InputError(
            f"{name} must have shape {tuple(shape)} and dtype {dtype} on {device}, "
            f"not {tuple(out.shape)} and {out.dtype} on {out.device}"
        )
    if is_expanded(out):
        raise InputError(f"{name} is written in place, so it cannot be an expanded view")


def require(holds: Tensor, message: str) -> None:
    """A condition on values. In a graph it is checked at each replay. Off the CPU it would be a host sync."""
    if not holds.is_cpu:
        return
    if is_watched():
        torch._assert_async(holds.all(), message)
    elif not holds.all():
        raise InputError(message)


def first_rows(x: Tensor | None, count: int) -> Tensor | None:
    """vLLM's layers pass some tensors with rows for sequences that are not in the call. Its kernels never read those."""
    return x[:count] if isinstance(x, Tensor) and x.dim() > 0 and 0 <= count < x.shape[0] else x


def overwrite(target: Tensor, values: Tensor) -> Tensor:
    """Write `values` over `target` wherever a raw kernel could. Returns a tensor with the right gradient."""
    if torch.compiler.is_compiling():
        if not (torch.is_grad_enabled() and target.requires_grad and target.is_leaf):
            return target.copy_(values)
        target.detach().copy_(values.detach())
        return values
    if target.is_inference():
        with torch.inference_mode():
            target.copy_(values)
        return values if values.requires_grad else target
    try:
        return target.copy_(values)
    except RuntimeError:
        if not (torch.is_grad_enabled() and (target.requires_grad or values.requires_grad)):
            raise
    # Autograd forbids writing a leaf, or one of the views from a split. It checks before it writes.
    target.data.copy_(values.detach())
    return values


def single_process_only(name: str) -> type:
    """A tensor-parallel layer. Programs import it beside the plain one, and build it only on several GPUs."""

    def refuse_to_build(self: object, *args: object, **kwargs: object) -> None:
        raise NotImplementedError(f"offroad does not support tensor parallelism, which {name} is for")

    return type(name, (torch.nn.Module,), {"__init__": refuse_to_build})


def version_getter(distribution: str) -> Callable[[str], str]:
    """A package's `__getattr__`. Its `__version__` has no "+offroad", since programs read the parts as numbers."""

    def get(name: str) -> str:
        if name != "__version__":
            raise AttributeError(f"offroad's {distribution} has no attribute {name!r}")
        return versions.text(distribution).partition("+")[0]

    return get
