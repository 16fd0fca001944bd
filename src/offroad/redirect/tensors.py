"""Moves of tensors and modules, pinned memory, and the legacy tensor types."""

import functools
from typing import Any

import torch
from torch._subclasses.functional_tensor import FunctionalTensor

from offroad.redirect import sides, target
from offroad.redirect.swaps import Function, Swaps

REASON = ".cuda(), .to(), pinned memory and torch.cuda's tensor types"

_TYPES = ("BFloat16", "Bool", "Byte", "Char", "Double", "Float", "Half", "Int", "Long", "Short")
_dtype = torch.dtype
_pin_memory = torch._C.TensorBase.pin_memory


@functools.cache
def _can_pin(kind: str) -> bool:
    if kind == "cpu":
        return False
    try:
        return _pin_memory(torch.empty(1, device="cpu")).is_cpu
    except RuntimeError:
        return False


def skips_pinning() -> bool:
    """Pinning only speeds a transfer up, so plain memory serves where the device has no such thing."""
    return target.enabled and not _can_pin(target.kind()) and target.claim()


def _to(original: Function) -> Function:
    def to(self: Any, *args: Any, **kwargs: Any) -> Any:
        asked = args[0] if args else kwargs.get("device")
        if asked is None or type(asked) is _dtype:
            return original(self, *args, **kwargs)
        device = target.translate(asked)
        if device is asked:
            moved = original(self, *args, **kwargs)
            # A torch.device("cpu") may well be `x.device`, so only the string means the host.
            return sides.to_host(moved) if target.claimed and type(asked) is str and asked == "cpu" else moved
        if args:
            return sides.to_device(self, original(self, device, *args[1:], **kwargs))
        return sides.to_device(self, original(self, **kwargs | {"device": device}))

    return to


def _cuda(original: Function) -> Function:
    def cuda(
        self: Any,
        device: Any = None,
        non_blocking: bool = False,
        *,
        memory_format: Any = torch.preserve_format,
    ) -> Any:
        if target.is_faked() or not target.claim():
            return original(self, device, non_blocking, memory_format=memory_format)
        if not (device is None or target.names_cuda(device) or torch.device(device).type == target.kind()):
            raise RuntimeError(f"Invalid device {device}, must be a cuda device")
        moved = self.to(
            target.device_at(target.index_of(device)), non_blocking=non_blocking, memory_format=memory_format
        )
        return sides.to_device(self, moved)

    return cuda


def _traced_cuda(original: Function) -> Function:
    """The compiler's tensors have a `cuda` of their own, which would ask torch for the current GPU."""

    def cuda(self: Any, *args: Any, **kwargs: Any) -> Any:
        return (torch.Tensor.cuda if target.claimed else original)(self, *args, **kwargs)

    return cuda


def _cpu(original: Function) -> Function:
    def cpu(self: Any, *args: Any, **kwargs: Any) -> Any:
        moved = original(self, *args, **kwargs)
        return sides.to_host(moved) if target.claimed else moved

    return cpu


def _pin(original: Function) -> Function:
    def pin_memory(self: Any, device: Any = None) -> Any:
        if self.is_cpu and skips_pinning():
            return self.clone()
        return original(self) if device is None else original(self, target.translate(device))

    return pin_memory


def _module_to(original: Function) -> Function:
    """Module.to parses its arguments first, and an integer does not parse without an accelerator."""

    def to(self: Any, *args: Any, **kwargs: Any) -> Any:
        if args and type(args[0]) is int:
            args = (cuda_at(args[0]), *args[1:])
        elif type(kwargs.get("device")) is int:
            kwargs["device"] = cuda_at(kwargs["device"])
        return original(self, *args, **kwargs)

    return to


def cuda_at(index: int) -> Any:
    return torch.device("cuda", max(index, 0)) if target.names_cuda(index) and target.claim() else index


class _LegacyType(type):
    """Stands for a type such as torch.cuda.FloatTensor."""

    original: Any
    host: Any

    def __call__(cls, *args: Any, device: Any = None, **kwargs: Any) -> Any:
        if not target.claim():
            return cls.original(*args, device=device, **kwargs)
        return cls.host(*args, **kwargs).cuda(device)

    def __instancecheck__(cls, instance: object) -> bool:
        return isinstance(instance, cls.original)

    def __getattr__(cls, name: str) -> Any:
        return getattr(cls.original, name)


def _legacy(asked: Any) -> tuple[Any, Any]:
    """What torch knows the type as, and the CPU's type if it is one of CUDA's to redirect."""
    if isinstance(asked, _LegacyType):
        return asked.original, asked.host if target.claim() else None
    if isinstance(asked, str) and asked in [f"torch.cuda.{name}Tensor" for name in _TYPES] and target.claim():
        return asked, getattr(torch, asked.removeprefix("torch.cuda."))
    return asked, None


def _type(original: Function) -> Function:
    def type_(self: Any, dtype: Any = None, non_blocking: bool = False, **kwargs: Any) -> Any:
        if dtype is None:
            return original(self, **kwargs)
        known, host = _legacy(dtype)
        if host is None:
            return original(self, known, non_blocking, **kwargs)
        return self.to("cuda", host.dtype, non_blocking, **kwargs)

    return type_


def _set_default_tensor_type(original: Function) -> Function:
    moved = False

    def set_default_tensor_type(t: Any, /) -> None:
        nonlocal moved
        known, host = _legacy(t)
        original(host or known)
        if host is not None and target.kind() != "cpu":
            torch.set_default_device(target.kind())
            moved = True
        elif moved:
            torch.set_default_device(None)
            moved = False

    return set_default_tensor_type


def patch(swaps: Swaps) -> None:
    # A lazy module's parameters allow only the methods on this list, which holds the originals.
    allowed = vars(torch.nn.parameter)["UninitializedTensorMixin"]._allowed_methods
    for name, replace in {"to": _to, "cuda": _cuda, "cpu": _cpu, "pin_memory": _pin, "type": _type}.items():
        is_allowed = getattr(torch.Tensor, name) in allowed
        wrapper = swaps.wrap(torch.Tensor, name, replace)
        if is_allowed:
            allowed.append(wrapper)
            swaps.on_undo(functools.partial(allowed.remove, wrapper))
    swaps.wrap(FunctionalTensor, "cuda", _traced_cuda)
    swaps.wrap(torch.nn.Module, "to", _module_to)
    swaps.wrap(torch, "set_default_tensor_type", _set_default_tensor_type)
    for name in (f"{name}Tensor" for name in _TYPES):
        fields = {
            "original": getattr(torch.cuda, name),
            "host": getattr(torch, name),
            "__module__": "torch.cuda",
        }
        swaps.set(torch.cuda, name, _LegacyType(name, (), fields))
