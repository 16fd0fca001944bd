"""Calls a vendor's kernels, and compares them with the float64 reference. For the probe's child alone."""

from collections.abc import Callable, Iterator
from functools import partial
from importlib import import_module
from typing import Any

import torch
from torch import Tensor

from offroad import ops, shims
from offroad.base import options
from offroad.base.ledger import is_within
from offroad.ops._selfcheck import Draws, parts
from offroad.shims._recipes import Arguments
from offroad.shims._trials import trials_of

# RMS error over RMS signal: a few times what rounding gives.
_MOST_ERROR = {torch.float32: 1e-4, torch.float16: 3e-3, torch.bfloat16: 1.5e-2, torch.float8_e4m3fn: 1e-1}
_MOST_ERROR_IN_TF32 = 5e-3  # Triton's default for fp32 products
_MOST_ERROR_IN_INT8 = 5e-2


def steps(
    package: str, device: torch.device, dtype: torch.dtype, head_sizes: tuple[int, ...]
) -> Iterator[tuple[str, Callable[[], str | None], bool]]:
    """Each trial's name, the trial, and whether its kernel may compile first."""
    _answer_with_references()
    trials, tried = trials_of(package), set()
    for module, recipes in trials.recipes.items():
        if not is_within(module, package) or (trials.needs_triton(module) and device.type == "cpu"):
            continue
        # Any GPU kernel may: SageAttention and FlashAttention for ROCm use Triton, and a driver compiles PTX.
        compiles = device.type != "cpu"
        most = max(_MOST_ERROR.get(dtype, 0), compiles * _MOST_ERROR_IN_TF32)
        most = _MOST_ERROR_IN_INT8 if trials.approximates else most
        for name, recipe in recipes.items():
            if name in tried or trials.has_heads(name) != bool(head_sizes):
                continue
            try:
                ours, theirs = shims.resolve(f"{module}.{name}"), getattr(import_module(module), name)
            except Exception:  # the host cannot get at it either
                continue
            tried.add(name)
            draw = Draws(0)
            draw.plain = True
            arguments = partial(recipe, draw, dtype, head_sizes[0] if head_sizes else 0)
            yield name, partial(_compare, theirs, ours, arguments, device, most), compiles


def _answer_with_references() -> None:
    """Makes the shims translate for the reference, in this process."""
    options.backend = "portable"
    for name in ops._CHECKED:
        op, _, reference = parts(name)
        op.portable = partial(_reference_results, op, reference.run)


def _reference_results(op: Any, run: Callable[[Any], tuple[Any, ...]], call: Any) -> tuple[Any, ...]:
    pairs = zip(run(call), op.empty_results(call), strict=True)
    return tuple(None if like is None else like.copy_(result) for result, like in pairs)


def _outcome(function: Callable[..., Any], arguments: Arguments, device: torch.device | str) -> list[Tensor]:
    """The first result, then each tensor argument after the call."""

    def placed(value: Any) -> Any:
        return value.to(device, copy=True) if isinstance(value, Tensor) else value

    leading, named = list(map(placed, arguments[0])), {name: placed(x) for name, x in arguments[1].items()}
    result = function(*leading, **named)
    if result is None:  # it writes its arguments
        result = leading
    first = result[0] if isinstance(result, tuple | list) else result
    if not isinstance(first, Tensor):
        raise TypeError(f"it returned {type(first).__name__}, not a tensor")
    if first.device.type != "cpu" and hasattr(backend := getattr(torch, first.device.type), "synchronize"):
        backend.synchronize()
    return [x.cpu() for x in (first, *leading, *named.values()) if isinstance(x, Tensor)]


def _compare(
    theirs: Callable[..., Any],
    ours: Callable[..., Any],
    make_arguments: Callable[[], Arguments],
    device: torch.device,
    most_error: float,
) -> str | None:
    arguments = make_arguments()
    found = _outcome(theirs, arguments, device)
    try:
        wanted = _outcome(ours, arguments, "cpu")
    except (NotImplementedError, RuntimeError, TypeError, ValueError):
        return None  # it ran, on a call that ours could not take over
    if most_error == _MOST_ERROR_IN_INT8:  # it also centres the caller's keys in place
        found, wanted = found[:1], wanted[:1]
    for got, want in zip(found, wanted, strict=True):
        if got.shape != want.shape:
            return f"gave the shape {tuple(got.shape)}, not {tuple(want.shape)}"
        error = float((got.double() - want.double()).norm() / want.double().norm())
        if not error <= most_error:
            return f"gave wrong numbers (relative error {error:.2g})"
    return None
