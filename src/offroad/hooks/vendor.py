"""Wraps the kernels of a real package that imports: the original where it works, ours elsewhere."""

import functools
import sys
from collections.abc import Callable
from operator import attrgetter
from types import ModuleType
from typing import Any

from offroad import probe, shims
from offroad.base import devices, options, patching
from offroad.base.errors import Drift
from offroad.base.patching import Patch, signature_of
from offroad.catalog import stand_ins, versions
from offroad.probe.verdicts import Faults

# By package, device, dtype and head sizes.
_verdicts: dict[tuple[Any, ...], Faults] = {}


def apply(name: str, late: bool) -> None:
    module = sys.modules.get(name)
    if module is None or probe.is_child:
        return
    if name in stand_ins.BY_MODULE:
        versions.follow_real(name, vars(module).get("__version__"))
    for row in (*_rows(module, name), *_stateful_rows(module, name)):
        patching.apply(row, rebind=late)
    if operators := getattr(shims.load(name), "OPERATORS", None):
        operators.offer()


def _rows(module: ModuleType, name: str) -> list[Patch]:
    shim = shims.load(name)
    reason = "the real kernel where it works, offroad's elsewhere"
    older = getattr(shim, "OLDER_KEYWORDS", ())
    return [
        Patch(name, kernel, functools.partial(_route, name, kernel, attrgetter(kernel)(shim), older), reason)
        for kernel in getattr(shim, "KERNELS", ())
        if hasattr(module, kernel.partition(".")[0])
    ] + [
        Patch(
            name,
            missing,
            functools.partial(_supply, getattr(shim, missing)),
            "the real package lacks it",
            adds=True,
        )
        for missing in getattr(shim, "SUPPLIED", ())
        if not hasattr(module, missing)
    ]


def _stateful_rows(module: ModuleType, name: str) -> list[Patch]:
    """An object's calls cannot be shared between the real class and ours, so the machine decides for all."""
    shim = shims.load(name)
    present = [each for each in getattr(shim, "STATEFUL", ()) if hasattr(module, each)]
    if not present or (options.backend is None and _uses_cuda()):
        return []
    reason = "the real one needs a CUDA device"
    return [Patch(name, each, functools.partial(_supply, getattr(shim, each)), reason) for each in present]


def _uses_cuda() -> bool:
    from offroad.redirect import target

    return options.device in ("auto", "cuda") and target.is_available("cuda")


def _supply(ours: object, original: object) -> object:
    return ours


def _judge(module: str, kernel: str, device: Any, dtype: Any, head_sizes: tuple[int, ...]) -> bool | None:
    """Whether the original is to be called. None while that cannot be found out."""
    import torch

    from offroad.shims._trials import trials_of

    trials = trials_of(module)
    trusted = devices.row(device.type).has_vendor_kernels  # if it cannot be tried, as on a fake tensor
    is_real = device.type == "cpu" or (
        hasattr(torch, device.type) and getattr(torch, device.type).is_available()
    )
    if not (is_real and dtype.is_floating_point) or dtype == torch.float64:
        return trusted
    if device.type == "cpu" and trials.needs_triton(module):
        return False
    # An extension is tried through the package that calls it.
    subject = (stand_ins.EXTENSIONS.get(module, module).partition(".")[0], device, dtype, head_sizes)
    if (faults := _verdicts.get(subject)) is None:
        if (faults := probe.kernel_faults(*subject)) is None:
            return None
        _verdicts[subject] = faults
    was_tried, fault = trials.fault_of(kernel, faults)
    if fault:
        probe.announce(*subject, f"{fault}; offroad's kernels take its place")
    return not fault if was_tried else trusted


def _route(
    module: str,
    name: str,
    ours: Callable[..., Any],
    older_keywords: tuple[str, ...],
    original: Callable[..., Any],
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
    from offroad.shims._trials import trials_of  # it needs torch, which pip's environment may lack

    trials = trials_of(module)
    has_heads, subject_of = trials.has_heads(name), trials.subjects.get(name)
    our_order = list(signature_of(ours).parameters)
    first_name = next(iter(our_order), "")
    known: dict[tuple[Any, ...], bool | None] = {}

    def works(device: Any, dtype: Any, head_size: int) -> bool:
        key = (device, dtype, head_size)
        if (answer := known.get(key)) is None:
            answer = known[key] = _judge(module, name, device, dtype, (head_size,) if head_size else ())
        return bool(answer)

    works._dynamo_marked_constant = True  # type: ignore[attr-defined]

    def keeps_original(args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
        if subject_of is not None:
            try:
                subject = subject_of(dict(zip(order or our_order, args, strict=False)) | kwargs)
            except (KeyError, AttributeError):  # a bad call, which ours explains
                return False
            return works(*subject)
        first = args[0] if args else kwargs.get(first_name)
        if not isinstance(first, torch.Tensor):
            tensors = [value for value in (*args, *kwargs.values()) if isinstance(value, torch.Tensor)]
            if not tensors:
                return torch.cuda.is_available()
            first = tensors[0]
        # A range makes the compiler settle on one size.
        head_size = len(range(first.shape[-1])) if has_heads and first.dim() else 0
        return works(first.device, first.dtype, head_size)

    @functools.wraps(getattr(original, "_init_fn", original))
    def kernel(*args: Any, **kwargs: Any) -> Any:
        if options.backend is None and keeps_original(args, kwargs):
            return original(*args, **kwargs)
        if len(args) > len(order):
            return ours(*args, **kwargs)
        return ours(**dict(zip(order, args, strict=False)), **kwargs)

    kernel.__signature__ = signature  # type: ignore[attr-defined]
    return kernel
