"""Calls into a library that was built for the CPU. A CUDA graph holds such a call as one operator."""

import ctypes
import functools
import threading
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_flatten, tree_unflatten

from offroad.redirect import capture

# Each call that a graph has captured, as a function of its tensors.
_captured: list[Callable[[list[Tensor]], None]] = []

_library = torch.library.Library("offroad", "FRAGMENT")
_library.define("tvm_ffi_call(Tensor(a!)[] tensors, int index) -> ()")
_library.impl("tvm_ffi_call", lambda tensors, index: _captured[index](tensors), "CPU")


class Module:
    """Gives the functions of a `tvm_ffi.Module`."""

    def __init__(self, module: Any, path: str) -> None:
        self._module, self._lock = module, threading.RLock()
        self._calls = ctypes.c_uint64.in_dll(ctypes.CDLL(path), "offroad_call")

    def implements_function(self, name: str) -> bool:
        return bool(self._module.implements_function(name))

    def get_function(self, name: str) -> Callable[..., Any]:
        return functools.partial(self._call, name, self._module.get_function(name))

    __getitem__ = get_function

    def __getattr__(self, name: str) -> Callable[..., Any]:
        if name.startswith("_"):
            raise AttributeError(name)
        function = vars(self)[name] = self.get_function(name)
        return function

    def _call(self, name: str, function: Callable[..., Any], *arguments: Any) -> Any:
        if capture.recorder():
            return _capture(name, functools.partial(self._call, name, function), arguments)
        with self._lock:
            self._calls.value += 1
            return function(*arguments)


def _capture(name: str, call: Callable[..., Any], arguments: tuple[Any, ...]) -> None:
    leaves, layout = tree_flatten(arguments)
    tensors = {at: leaf for at, leaf in enumerate(leaves) if isinstance(leaf, Tensor)}
    if not tensors:
        raise capture.refusal(f"it calls {name} with no torch tensor")
    places, others = list(tensors), {at: leaf for at, leaf in enumerate(leaves) if at not in tensors}

    def replay(given: list[Tensor]) -> None:
        values = others | dict(zip(places, given, strict=True))
        if call(*tree_unflatten([values[at] for at in sorted(values)], layout)) is not None:
            raise capture.refusal(f"{name} returns a value to the host")

    _captured.append(replay)
    torch.ops.offroad.tvm_ffi_call(list(tensors.values()), len(_captured) - 1)
