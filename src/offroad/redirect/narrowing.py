"""On a device without float64, what a CUDA program puts there in float64 becomes float32.

A cast between the two copies on CUDA, so memory that is made in float64's place is marked. What an operator computes
from it is not, and there a cast is a guess.
"""

import warnings
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from offroad.base import devices, report
from offroad.redirect import callers, callsites, guesses, swaps, target
from offroad.redirect.swaps import Function, Swaps

# The kind of that device, once the program has asked for CUDA. Until then its own requests stay as they are.
kind: str | None = None

_NARROWER: dict[Any, torch.dtype] = {
    **dict.fromkeys((torch.float64, float), torch.float32),
    **dict.fromkeys((torch.complex128, complex), torch.complex64),
}
_OF_ARRAYS = {"float64": torch.float64, "complex128": torch.complex128}
# Both functions and methods, with a `dtype` to work in.
_OPERATORS = ("sum", "nansum", "mean", "nanmean", "prod", "cumsum", "cumprod", "softmax", "log_softmax")
_MARK = "_offroad_wide"

# By a checkpoint's storage, so that tensors which shared one still do.
_narrow_storages = WeakIdKeyDictionary()


def start() -> None:
    global kind
    kind = None if devices.row(target.kind()).has_wide_types else target.kind()
    if kind:
        swaps.enter("narrowing", "float64 in operators and checkpoints becomes float32", _patch, late=True)


def stop() -> None:
    global kind
    kind = None


def _is_there(device: Any) -> bool:
    return torch.device(device).type == kind


def _narrowed(dtype: Any) -> torch.dtype:
    if "redirect.float64" not in report.events:
        sentence = f"{kind} has no float64, so float32 takes its place; `offroad run --device cpu` keeps it"
        report.event("redirect.float64", "applied", sentence, report.ATTENTION)
        callsites.call(callers.outside_torch(), warnings.warn, (f"offroad: {sentence}", RuntimeWarning), {})
    return _NARROWER[dtype]


def _is_dtype(value: Any) -> bool:
    return isinstance(value, torch.dtype | type)


def narrows(tensor: Tensor, dtype: Any) -> bool:
    """For a cast of a tensor that stays where it is."""
    return _is_dtype(dtype) and dtype in _NARROWER and _is_there(tensor.device)


def _storage(tensor: Any) -> Any:
    if isinstance(tensor, Tensor):
        with torch._C.DisableTorchFunction(), suppress(NotImplementedError):  # it is sparse, or within vmap
            return tensor.untyped_storage()
    return None


def _is_marked(tensor: Tensor) -> bool:
    return hasattr(_storage(tensor), _MARK) and tensor.dtype in _NARROWER.values()


def widened(source: Any, made: Any) -> Any:
    """`made` is what torch made of `source`, in a dtype that has taken a wide one's place."""
    if made is source and not _is_marked(source):
        made = source.clone()
    if (storage := _storage(made)) is not None:
        setattr(storage, _MARK, True)
    return made


def cast(source: Any, made: Any, is_spelt: bool = False) -> Any:
    """The same for any other dtype. Unless that `is_spelt` out, it may have been read from a narrowed tensor."""
    if made is not source or "redirect.float64" not in report.events or made.dtype not in _NARROWER.values():
        return made
    if _is_marked(source):
        made = source.clone()
        if is_spelt:
            return made
    frame = callsites.caller()
    return guesses.cast(source, made, frame) if frame and callsites.is_program(frame) else made


def _moved(source: Any, made: Any) -> Any:
    return made


def move(
    tensor: Tensor, args: Any, kwargs: dict[str, Any]
) -> tuple[Tensor, Any, Any, Callable[[Any, Any], Any]]:
    """The arguments of `Tensor.to`, in which CUDA has been translated, and what is to finish its result."""
    given = (*args, *kwargs.values())
    if any(isinstance(value, Tensor) for value in given):
        return tensor, args, kwargs, cast
    dtype = next(filter(_is_dtype, given), None)
    device = args[0] if args and args[0] is not dtype else kwargs.get("device")
    device = tensor.device if device is None else device
    if (dtype or tensor.dtype) not in _NARROWER or not _is_there(device):
        return tensor, args, kwargs, cast if dtype else _moved
    narrow = _narrowed(dtype or tensor.dtype)
    if dtype is None:
        return tensor.to(narrow), args, kwargs, widened
    options = {name: kwargs[name] for name in ("memory_format",) if name in kwargs}
    copies = kwargs.get("copy") or [value for value in args if type(value) is bool][1:] == [True]
    if _is_marked(tensor) and tensor.dtype is narrow and not copies:
        return tensor, (device,), options, widened
    return tensor, (device, narrow), options | {"copy": True}, widened


def _natural_dtype(function: Function, args: Any, kwargs: dict[str, Any], source: Any) -> Any:
    """What a factory gives when it is asked for no dtype. None if that cannot be a wide one."""
    if isinstance(source, Tensor):
        return source.dtype
    if hasattr(source, "dtype"):
        return _OF_ARRAYS.get(str(source.dtype))
    if isinstance(source, list | tuple) or torch.get_default_dtype() is torch.float64:
        rehearsal = {name: value for name, value in kwargs.items() if name != "generator"}
        with suppress(RuntimeError, TypeError, ValueError):  # the real call says what is wrong
            return function(*args, **rehearsal | {"device": "meta"}).dtype
    return None


def factory(function: Function, args: Any, kwargs: dict[str, Any], source: Any) -> bool:
    """Narrows the keywords, and says if it did. Without them, the dtype and the device are those of `source`."""
    device = kwargs.get("device")
    if device is None and isinstance(source, Tensor):
        device = source.device
    if device is None or not _is_there(device) or kwargs.get("out") is not None:
        return False
    dtype = kwargs.get("dtype") or _natural_dtype(function, args, kwargs, source)
    if not (_is_dtype(dtype) and dtype in _NARROWER):
        return False
    kwargs["dtype"] = _narrowed(dtype)
    return True


def _cdouble(original: Function) -> Function:
    def cdouble(self: Tensor, **kwargs: Any) -> Any:
        return (
            self.to(torch.complex128, **kwargs)
            if narrows(self, torch.complex128)
            else original(self, **kwargs)
        )

    return cdouble


def _cfloat(original: Function) -> Function:
    return lambda self, **kwargs: cast(self, original(self, **kwargs), is_spelt=True)


def _operator(original: Function) -> Function:
    def operator(*args: Any, **kwargs: Any) -> Any:
        tensor = args[0] if args else kwargs.get("input", kwargs.get("x"))
        if kind and isinstance(tensor, Tensor):
            if narrows(tensor, kwargs.get("dtype")):
                kwargs["dtype"] = _narrowed(kwargs["dtype"])
            elif len(args) == 3 and narrows(tensor, args[2]):  # as softmax takes it
                args = (*args[:2], _narrowed(args[2]))
        return original(*args, **kwargs)

    return operator


def note_restored(storage: Any, restored: Any) -> None:
    """In torch's old format, tensors are built before their storages are read."""
    if kind and getattr(storage, "_torch_load_uninitialized", False):
        _narrow_storages[restored] = None


def _rebuilding(original: Function) -> Function:
    """A checkpoint's storage arrives as bytes, which a narrowed tensor would take for its own numbers."""

    def _rebuild_tensor(storage: Any, *layout: Any) -> Any:
        wide = storage._untyped_storage
        if storage.dtype not in _NARROWER or not _is_there(wide.device):
            return original(storage, *layout)
        if wide not in _narrow_storages:
            values = torch.ops.aten.empty([0], dtype=storage.dtype, device="cpu").set_(wide.cpu())
            narrow = values.to(_narrowed(storage.dtype)).to(wide.device)
            _narrow_storages[wide] = narrow._typed_storage()
        if _narrow_storages[wide] is None:
            raise RuntimeError(
                f"{kind} has no float64, and this checkpoint holds some in torch's old format: "
                'load it with map_location="cpu", or use `offroad run --device cpu`'
            )
        return original(_narrow_storages[wide], *layout)

    return _rebuild_tensor


def _patch(group: Swaps) -> None:
    """Only on such a device, so that no other pays for the wrappers."""
    group.wrap(torch._utils, "_rebuild_tensor", _rebuilding)
    group.wrap(Tensor, "cdouble", _cdouble)
    group.wrap(Tensor, "cfloat", _cfloat)
    for name in _OPERATORS:
        group.wrap(Tensor, name, _operator)
        group.wrap_scriptable(torch, name, _operator)
    for name in ("norm", "vector_norm", "matrix_norm"):
        group.wrap_scriptable(torch.linalg, name, _operator)
