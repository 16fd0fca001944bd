"""The decorators that programs' own fla-style ops import."""

import functools
import inspect
from collections.abc import Callable, Collection
from typing import Any

import torch
import torch.utils.checkpoint

__all__ = ["assert_inference_only", "checkpoint", "contiguous", "input_guard", "tensor_cache"]

Function = Callable[..., Any]


def assert_inference_only(*tensors: torch.Tensor | None) -> None:
    if torch.is_grad_enabled() and any(x.requires_grad for x in tensors if x is not None):
        raise NotImplementedError("writing in place is inference-only, so it needs torch.no_grad()")


def tensor_cache(fn: Function) -> Function:
    """Upstream remembers recent results, which only saves time."""
    return fn


def input_guard(
    fn: Function | None = None, *, no_guard_contiguous: bool | Collection[str] = False
) -> Function:
    """Makes tensor arguments contiguous, but for those named."""
    if fn is None:
        return functools.partial(input_guard, no_guard_contiguous=no_guard_contiguous)
    names = list(inspect.signature(fn).parameters)

    def prepare(name: str | None, value: Any) -> Any:
        is_kept = (
            no_guard_contiguous if isinstance(no_guard_contiguous, bool) else name in no_guard_contiguous
        )
        return value.contiguous() if isinstance(value, torch.Tensor) and not is_kept else value

    @functools.wraps(fn)
    def guarded(*args: Any, **kwargs: Any) -> Any:
        by_position = [prepare(names[i] if i < len(names) else None, value) for i, value in enumerate(args)]
        return fn(*by_position, **{name: prepare(name, value) for name, value in kwargs.items()})

    return guarded


contiguous = input_guard


def checkpoint(fn: Function) -> Function:
    @functools.wraps(fn)
    def recomputed(*args: Any, **kwargs: Any) -> Any:
        return torch.utils.checkpoint.checkpoint(fn, *args, use_reentrant=False, **kwargs)

    return recomputed
