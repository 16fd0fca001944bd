"""Functions that take `device=`, the default device, and generators."""

import functools
from typing import Any

import torch
from torch.jit import _builtins
from torch.overrides import handle_torch_function, has_torch_function_unary
from torch.utils import _device

from offroad.redirect import sides, target, tensors
from offroad.redirect.swaps import Function, Swaps

REASON = "device= in factories, the default device, and generators"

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

_in_mode = torch._C._is_torch_function_mode_enabled


def _redirected(kwargs: dict[str, Any]) -> bool:
    """Rewrites the keywords, and says whether they named CUDA."""
    if kwargs.get("pin_memory") and tensors.skips_pinning():
        kwargs["pin_memory"] = False
    asked = kwargs.get("device")
    if asked is None or (device := target.translate(asked)) is asked:
        return False
    kwargs["device"] = device
    return True


def _function(name: str, original: Function) -> Function:
    takes_tensor, from_data = name in _LIKE, name in _FROM_DATA

    def factory(*args: Any, **kwargs: Any) -> Any:
        # Modes and subclasses compare the function with `torch.zeros`, so they must be shown this one.
        if _in_mode() or (takes_tensor and args and has_torch_function_unary(args[0])):
            return handle_torch_function(factory, args[:1] if takes_tensor else (), *args, **kwargs)
        if kwargs and _redirected(kwargs):
            made = original(*args, **kwargs)
            return sides.to_device(args[0], made) if from_data and args else sides.mark(made)
        try:
            return original(*args, **kwargs)
        except TypeError:
            # Kept as a class attribute, a Python function is given `self`; the built-in one was not.
            if not (args and any(v is factory for cls in type(args[0]).__mro__ for v in vars(cls).values())):
                raise
        return factory(*args[1:], **kwargs)

    return factory


def _method(original: Function) -> Function:
    def method(*args: Any, **kwargs: Any) -> Any:
        if kwargs and _redirected(kwargs):
            return sides.mark(original(*args, **kwargs))
        return original(*args, **kwargs)

    return method


def _context(original: Function) -> Function:
    def __init__(self: Any, device: Any) -> None:
        original(self, target.translate(device))

    return __init__


def _generator(original: Any) -> type:
    """A class that makes, and answers `isinstance` for, torch's own generators."""

    class Meta(type(original)):  # type: ignore[misc]
        def __instancecheck__(cls, instance: object) -> bool:
            return isinstance(instance, original) if cls is Generator else super().__instancecheck__(instance)

        def __subclasscheck__(cls, other: type) -> bool:
            return issubclass(other, original) if cls is Generator else super().__subclasscheck__(other)

    class Generator(original, metaclass=Meta):  # type: ignore[misc]
        __module__, __qualname__, __doc__ = "torch", "Generator", original.__doc__

        def __new__(cls, *args: Any, **kwargs: Any) -> Any:
            _redirected(kwargs)
            args = (*map(target.translate, args[:1]), *args[1:])
            return original.__new__(original if cls is Generator else cls, *args, **kwargs)

    return Generator


def patch(swaps: Swaps) -> None:
    # Both tables are built once, from whatever these names then hold, and must know both versions.
    constructors, scripted = _device._device_constructors(), _builtins._get_builtin_table()
    functions = [*((torch, name) for name in _FUNCTIONS), (torch.fft, "fftfreq"), (torch.fft, "rfftfreq")]
    for owner, name in functions:
        original = getattr(owner, name)
        wrapper = swaps.wrap(owner, name, functools.partial(_function, name))
        if original in constructors:
            constructors.add(wrapper)
            swaps.on_undo(functools.partial(constructors.discard, wrapper))
        if id(original) in scripted:
            scripted[id(wrapper)] = scripted[id(original)]
            swaps.on_undo(functools.partial(scripted.pop, id(wrapper)))
    for name in _METHODS:
        swaps.wrap(torch.Tensor, name, _method)
    swaps.wrap(_device.DeviceContext, "__init__", _context)
    swaps.set(torch, "Generator", _generator(torch.Generator))
