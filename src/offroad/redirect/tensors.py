"""Moves of tensors, pinned memory, and the legacy tensor types."""

import functools
import sys
from typing import Any

import torch
from torch import Tensor
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.overrides import has_torch_function_unary

from offroad.redirect import callsites, narrowing, sides, target, transfers
from offroad.redirect.sides import DEVICE, EITHER
from offroad.redirect.swaps import Function, Swaps

REASON = ".cuda(), .to(), pinned memory and torch.cuda's tensor types"

_TYPES = ("BFloat16", "Bool", "Byte", "Char", "Double", "Float", "Half", "Int", "Long", "Short")
# Their results are on the side of their tensors.
_STAYING = ("half", "bfloat16", "long", "int", "clone", "__deepcopy__")
_ANSWERS: dict[str, str] = {}
_dtype = torch.dtype
_in_mode = torch._C._is_torch_function_mode_enabled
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


def _casting(original: Function, self: Any, args: Any, kwargs: dict[str, Any], depth: int = 1) -> Any:
    """torch warns when a cast drops imaginary parts, and is to name the line that called the wrapper."""
    if type(self) is Tensor and not _in_mode() and self.is_complex():
        return callsites.call(sys._getframe(depth).f_back, original, (self, *args), kwargs)
    return original(self, *args, **kwargs)


def _moving(original: Function, self: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    if not narrowing.kind:
        return _casting(original, self, args, kwargs, depth=2)
    source, args, kwargs, finish = narrowing.move(self, args, kwargs)
    return finish(self, _casting(original, source, args, kwargs, depth=2))


def _to(original: Function) -> Function:
    def to(self: Any, *args: Any, **kwargs: Any) -> Any:
        asked = args[0] if args else kwargs.get("device", kwargs.get("tensor"))
        stays = asked is None or type(asked) is _dtype
        # Models do this many times a step: `x.to(dtype)` and `x.to(y.device)`, where there is nothing to do.
        if type(self) is Tensor and not _in_mode():
            if stays:
                if asked is self.dtype and len(args) == 1 and not kwargs and not narrowing.kind:
                    return original(self, asked)
            elif (asked is EITHER or asked is DEVICE) and not self.is_complex():
                moved = original(self, *args, **kwargs)
                if moved is self:
                    side = sides.of_storage(storage := sides.storage_of(self))
                    if side is DEVICE:
                        return moved
                    if side is EITHER:
                        return (
                            transfers.stay(moved, storage, sys._getframe().f_back) if sides.apart else moved
                        )
                return transfers.finish(self, moved, asked)
        if stays:
            moved = _moving(original, self, args, kwargs)
            return moved if moved is self else sides.inherit(moved, self)
        if (device := sides.translate(asked)) is asked:
            moved = _moving(original, self, args, kwargs)
            # A mode or a subclass has called this function again, and that call has finished the transfer.
            return moved if has_torch_function_unary(self) else transfers.finish(self, moved, asked)
        if args:
            return transfers.to_cuda(self, _moving(original, self, (device, *args[1:]), kwargs))
        return transfers.to_cuda(self, _moving(original, self, args, kwargs | {"device": device}))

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
        there = sides.standing_for(target.device_at(target.index_of(device)))
        return transfers.to_cuda(self, self.to(there, non_blocking=non_blocking, memory_format=memory_format))

    return cuda


def _traced_cuda(original: Function) -> Function:
    """The compiler's tensors have a `cuda` of their own, which would ask torch for the current GPU."""

    def cuda(self: Any, *args: Any, **kwargs: Any) -> Any:
        return (torch.Tensor.cuda if target.claimed else original)(self, *args, **kwargs)

    return cuda


def _cpu(original: Function) -> Function:
    def cpu(self: Any, *args: Any, **kwargs: Any) -> Any:
        return transfers.finish(self, original(self, *args, **kwargs), sides.HOST)

    return cpu


def _staying(original: Function) -> Function:
    def staying(self: Any, *args: Any, **kwargs: Any) -> Any:
        made = _casting(original, self, args, kwargs)
        return made if made is self else sides.inherit(made, self)

    return staying


def _float(original: Function) -> Function:
    def float_(self: Any, *args: Any, **kwargs: Any) -> Any:
        made = _casting(original, self, args, kwargs)
        if narrowing.kind:
            made = narrowing.cast(self, made, is_spelt=True)
        return made if made is self else sides.inherit(made, self)

    return float_


def _double(original: Function) -> Function:
    def double(self: Any, *args: Any, **kwargs: Any) -> Any:
        if narrowing.kind and narrowing.narrows(self, torch.float64):
            return self.to(torch.float64, *args, **kwargs)
        made = _casting(original, self, args, kwargs)
        return made if made is self else sides.inherit(made, self)

    return double


def _type_as(original: Function) -> Function:
    def type_as(self: Any, other: Any) -> Any:
        moved = _casting(original, self, (other,), {})
        if narrowing.kind:
            moved = narrowing.cast(self, moved)
        return transfers.finish(self, moved, other) if sides.apart else moved

    return type_as


def _numpy(original: Function) -> Function:
    def numpy(self: Any, *, force: bool = False) -> Any:
        if force and sides.apart:
            self = transfers.finish(self, self, sides.HOST)
        elif (storage := sides.storage_of(self)) is not None:
            sides.mark_storage(storage, sides.of_storage(storage))  # it is about to look like an array's
        return callsites.call(sys._getframe().f_back, original, (self,), {"force": True} if force else {})

    return numpy


def _pin(original: Function) -> Function:
    def pin_memory(self: Any, device: Any = None) -> Any:
        if self.is_cpu and skips_pinning():
            return sides.mark(self.clone(), sides.HOST)
        return original(self) if device is None else original(self, target.translate(device))

    return pin_memory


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


def _is_answer(name: Any) -> bool:
    """Whether a type's name came from `y.type()`, and was not written out."""
    return type(name) is str and _ANSWERS.get(name) is name


def _type(original: Function) -> Function:
    def type_(self: Any, dtype: Any = None, non_blocking: bool = False, **kwargs: Any) -> Any:
        if dtype is None:
            name = original(self, **kwargs)
            return _ANSWERS.setdefault(name, name) if type(name) is str else name
        known, host = _legacy(dtype)
        if host is not None:
            return self.to("cuda", host.dtype, non_blocking, **kwargs)
        if narrowing.kind and narrowing.narrows(self, known):
            return self.to(known, non_blocking, **kwargs)
        moved = _casting(original, self, (known, non_blocking), kwargs)
        if narrowing.kind:
            moved = narrowing.cast(self, moved)
        if type(dtype) is _dtype:
            return moved if moved is self else sides.inherit(moved, self)
        # `x.type(y.type())` is a way to match y, whose type never names CUDA here.
        return transfers.finish(self, moved, sides.EITHER if _is_answer(dtype) else "cpu")

    return type_


def _set_default_tensor_type(original: Function) -> Function:
    moved = False

    def set_default_tensor_type(t: Any, /) -> None:
        nonlocal moved
        known, host = _legacy(t)
        original(host or known)
        sides.default = sides.HOST if host is None else sides.standing_for(target.device_at(None))
        if host is not None and target.kind() != "cpu":
            torch.set_default_device(target.kind())
            moved = True
        elif moved:
            torch.set_default_device(None)
            moved = False

    return set_default_tensor_type


def patch(swaps: Swaps) -> None:
    moves = {"to": _to, "cuda": _cuda, "cpu": _cpu, "type": _type, "type_as": _type_as, "numpy": _numpy}
    casts = dict.fromkeys(_STAYING, _staying) | {"float": _float, "double": _double}
    for name, replace in {**moves, **casts, "pin_memory": _pin}.items():
        swaps.wrap(Tensor, name, replace)
    swaps.wrap(FunctionalTensor, "cuda", _traced_cuda)
    swaps.wrap(FunctionalTensor, "cpu", _cpu)
    target.on_claim += [sides.on_claim, narrowing.start]
    swaps.wrap(torch, "set_default_tensor_type", _set_default_tensor_type)
    for name in (f"{name}Tensor" for name in _TYPES):
        fields = {
            "original": getattr(torch.cuda, name),
            "host": getattr(torch, name),
            "__module__": "torch.cuda",
        }
        swaps.set(torch.cuda, name, _LegacyType(name, (), fields))
