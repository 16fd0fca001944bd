"""Functions that take `device=`, and the default device."""

import functools
import sys
from typing import Any

import torch
from torch import Tensor
from torch.fx import Proxy
from torch.overrides import handle_torch_function, has_torch_function_unary
from torch.utils import _device

from offroad.redirect import callsites, narrowing, sides, tensors, transfers
from offroad.redirect.swaps import Function, Swaps

REASON = "device= in factories, and the default device"

_LIKE = ("empty_like", "full_like", "ones_like", "rand_like", "randint_like", "randn_like", "zeros_like")
_FROM_DATA = ("as_tensor", "asarray")  # these may hand back the caller's memory
_FUNCTIONS = (
    *("arange", "empty", "empty_permuted", "empty_strided", "eye", "full", "linspace", "logspace", "normal"),
    *("ones", "rand", "randint", "randn", "randperm", "range", "scalar_tensor", "tensor", "zeros"),
    *("tril_indices", "triu_indices", *_LIKE, *_FROM_DATA),
    *(f"{name}_window" for name in ("bartlett", "blackman", "hamming", "hann", "kaiser")),
    *(f"sparse_{layout}_tensor" for layout in ("bsc", "bsr", "compressed", "coo", "csc", "csr")),
)
_METHODS = ("new", "new_empty", "new_empty_strided", "new_full", "new_ones", "new_tensor", "new_zeros")
# How the names begin of those that warn of their arguments.
_WARNING = ("tensor", "range", "sparse", *_FROM_DATA)

_in_mode = torch._C._is_torch_function_mode_enabled


def _destination(kwargs: dict[str, Any]) -> tuple[Any, bool]:
    """Rewrites the keywords. Returns the device that they now give, and whether they named CUDA."""
    if kwargs.get("pin_memory") and tensors.skips_pinning():
        kwargs["pin_memory"] = False
    asked = kwargs.get("device")
    if (
        asked is None
        or asked is sides.EITHER
        or asked is sides.DEVICE
        or (device := sides.translate(asked)) is asked
    ):
        return asked, False
    kwargs["device"] = device
    return device, True


def _place(made: Any, device: Any) -> Any:
    """Marks the side of a new tensor that was given a device."""
    side = None if device is sides.EITHER else sides.named_by(device)
    return made if side is None else sides.mark(made, transfers.arrival(device, side))


def _convert(data: Any, made: Any, device: Any, named_cuda: bool) -> Any:
    """`made` may be in the memory of `data`, a tensor or an array."""
    if named_cuda:
        return transfers.to_cuda(data, made)
    if device is not None:
        return transfers.finish(data, made, device)
    if isinstance(data, Tensor):
        return made if made is data else sides.inherit(made, data)
    return transfers.to_cuda(data, made) if sides.default is sides.DEVICE else sides.mark(made, sides.HOST)


def _first(args: Any, kwargs: dict[str, Any]) -> Any:
    return args[0] if args else kwargs.get("data", kwargs.get("obj", kwargs.get("input")))


def _function(name: str, public: list[Any], original: Function) -> Function:
    """`public` holds what the program knows this function as."""
    like, from_data, may_warn = name in _LIKE, name in _FROM_DATA, name.startswith(_WARNING)
    follows = like or name in ("normal", "tensor")  # without a device, the result is beside the argument
    # The first is the native kernels' own, whose every call would pay. The second may mix a host number in.
    marks = name not in ("empty_like", "normal")

    def factory(*args: Any, **kwargs: Any) -> Any:
        # Modes and subclasses compare the function with `torch.zeros`, so they must be shown that one.
        if _in_mode() or (like and args and has_torch_function_unary(args[0])):
            return handle_torch_function(public[0], args[:1] if like else (), *args, **kwargs)
        device, named_cuda = _destination(kwargs) if kwargs else (None, False)
        if may_narrow := narrowing.kind:
            source = _first(args, kwargs) if follows or from_data else None
            is_narrowed = narrowing.factory(original, args, kwargs, source)
        has_out = "out" in kwargs and kwargs["out"] is not None
        if may_warn or has_out:
            made = callsites.call(sys._getframe().f_back, original, args, kwargs)
        else:
            made = original(*args, **kwargs)
        if may_narrow and kwargs.get("dtype"):
            made = (narrowing.widened if is_narrowed else narrowing.cast)(source, made)
        if type(made) is not Tensor and isinstance(made, Proxy) and made.node.target is original:
            made.node.target = public[0]
        elif from_data and kwargs.get("copy") is not False:
            return _convert(_first(args, kwargs), made, device, named_cuda)
        elif has_out or from_data:
            return made
        elif device is not None:
            return _place(made, device)
        elif not follows:
            return sides.mark(made, sides.default)
        elif marks and args:
            is_list = name == "tensor" and not isinstance(args[0], Tensor)
            return sides.mark(made, sides.default) if is_list else sides.inherit(made, args[0])
        return made

    return factory


def _method(name: str, original: Function) -> Function:
    may_warn = name in ("new", "new_tensor")
    marks = name not in ("new", "new_empty")  # the first may share memory; the native kernels use the second

    def method(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        device = _destination(kwargs)[0] if kwargs else None
        if narrowing.kind and name != "new":
            narrowing.factory(original, args, kwargs, self)
        if may_warn:
            made = callsites.call(sys._getframe().f_back, original, (self, *args), kwargs)
        else:
            made = original(self, *args, **kwargs)
        if device is not None:
            return _place(made, device)
        return sides.inherit(made, self) if marks else made

    return method


def _context(original: Function) -> Function:
    def __init__(self: Any, device: Any) -> None:
        original(self, device := sides.translate(device))
        if isinstance(device, torch.device):  # this very object, which may stand for a side
            self.device = device

    return __init__


def patch(swaps: Swaps) -> None:
    # This table is built once, from whatever these names then hold. It must hold the originals, which outlast
    # the wrappers and are equal to them.
    _device._device_constructors()
    functions = [*((torch, name) for name in _FUNCTIONS), (torch.fft, "fftfreq"), (torch.fft, "rfftfreq")]
    for owner, name in functions:
        public = list[Any]()
        public.append(swaps.wrap_scriptable(owner, name, functools.partial(_function, name, public)))
    for name in _METHODS:
        swaps.wrap(Tensor, name, functools.partial(_method, name))
    swaps.wrap(_device.DeviceContext, "__init__", _context)
