"""On a device without float64, what a CUDA program puts there in float64 becomes float32."""

import warnings
from typing import Any

import torch
from torch import Tensor

from offroad.base import devices, report
from offroad.redirect import callers, callsites, target

# The kind of that device, once the program has asked for CUDA. Until then its own requests stay as they are.
kind: str | None = None

_NARROWER: dict[Any, torch.dtype] = {
    **dict.fromkeys((torch.float64, float), torch.float32),
    **dict.fromkeys((torch.complex128, complex), torch.complex64),
}
_OF_ARRAYS = {"float64": torch.float64, "complex128": torch.complex128}


def start() -> None:
    global kind
    kind = None if devices.row(target.kind()).has_wide_types else target.kind()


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


def cast(tensor: Tensor, dtype: Any) -> Any:
    """The dtype to give a tensor that stays where it is."""
    return _narrowed(dtype) if dtype in _NARROWER and _is_there(tensor.device) else dtype


def move(tensor: Tensor, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Tensor, Any, dict[str, Any]]:
    """The arguments of `Tensor.to`, in which CUDA has been translated."""
    given = (*args, *kwargs.values())
    dtype = next(filter(_is_dtype, given), None)
    if (dtype or tensor.dtype) not in _NARROWER or any(isinstance(value, Tensor) for value in given):
        return tensor, args, kwargs
    device = args[0] if args and args[0] is not dtype else kwargs.get("device")
    if not _is_there(tensor.device if device is None else device):
        return tensor, args, kwargs
    narrow = _narrowed(dtype or tensor.dtype)
    if dtype is None:
        return tensor.to(narrow), args, kwargs
    args = tuple(narrow if value is dtype else value for value in args)
    return tensor, args, kwargs | {"dtype": narrow} if "dtype" in kwargs else kwargs


def _dtype_of(data: Any) -> Any:
    while isinstance(data, list | tuple) and data:
        data = data[0]
    return data.dtype if isinstance(data, Tensor) else _OF_ARRAYS.get(str(getattr(data, "dtype", "")))


def factory(kwargs: dict[str, Any], source: Any) -> None:
    """Rewrites the keywords. `source` is what the result takes its dtype and device from, if it is given none."""
    dtype, device = kwargs.get("dtype") or _dtype_of(source), kwargs.get("device")
    if device is None and isinstance(source, Tensor):
        device = source.device
    if _is_dtype(dtype) and dtype in _NARROWER and device is not None and _is_there(device):
        kwargs["dtype"] = _narrowed(dtype)
