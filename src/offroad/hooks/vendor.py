"""Wraps the kernels of a real package that imports: the original on its own devices, ours elsewhere."""

import functools
from collections.abc import Callable
from operator import attrgetter
from types import ModuleType
from typing import Any

from offroad import _state
from offroad.hooks import catalog
from offroad.hooks.ledger import Drift, Patch, signature_of

# CUDA and ROCm, and the devices whose makers ship ports under the same package names.
_VENDOR_DEVICES = ("cuda", "mlu", "musa", "xpu")


def patches(module: ModuleType, name: str) -> list[Patch]:
    shim = catalog.shim(name)
    reason = "the real kernel on its own devices, offroad's elsewhere"
    older = getattr(shim, "OLDER_KEYWORDS", ())
    return [
        Patch(name, kernel, functools.partial(_route, attrgetter(kernel)(shim), older), reason)
        for kernel in getattr(shim, "KERNELS", ())
        if hasattr(module, kernel.partition(".")[0])
    ]


def _route(
    ours: Callable[..., Any], older_keywords: tuple[str, ...], original: Callable[..., Any]
) -> Callable[..., Any]:
    import torch

    try:
        signature = signature_of(original)
    except (TypeError, ValueError):  # a compiled function
        signature = signature_of(ours)
    named = [p for p in signature.parameters.values() if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
    if unknown := [p.name for p in named if p.name not in (*signature_of(ours).parameters, *older_keywords)]:
        raise Drift(f"this version has a parameter that offroad does not know, {unknown[0]}")
    # Versions differ in their order of arguments, so ours takes them by the original's names.
    order = [p.name for p in named if p.kind != p.KEYWORD_ONLY]

    @functools.wraps(getattr(original, "_init_fn", original))
    def kernel(*args: Any, **kwargs: Any) -> Any:
        if _state.backend is None:
            tensors = [value for value in (*args, *kwargs.values()) if isinstance(value, torch.Tensor)]
            if tensors[0].device.type in _VENDOR_DEVICES if tensors else torch.cuda.is_available():
                return original(*args, **kwargs)
        if len(args) > len(order):
            return ours(*args, **kwargs)
        return ours(**dict(zip(order, args, strict=False)), **kwargs)

    kernel.__signature__ = signature  # type: ignore[attr-defined]
    return kernel
