"""Replaces many attributes under one row of the ledger."""

import functools
import inspect
from collections.abc import Callable
from types import MethodDescriptorType, ModuleType
from typing import Any

from torch.jit import _builtins

from offroad.base import ledger
from offroad.ops._modes import hide_from_dynamo
from offroad.redirect import builtin, callers

Function = Callable[..., Any]


class Swaps:
    def __init__(self) -> None:
        self._undo: list[Callable[[], object]] = []
        self._pairs: list[tuple[object, object]] = []

    def on_undo(self, action: Callable[[], object]) -> None:
        self._undo.append(action)

    def set(self, owner: Any, name: str, new: Any) -> None:
        if isinstance(owner, ModuleType) and name in vars(owner):
            self._pairs.append((vars(owner)[name], new))
        self.on_undo(ledger.swap(owner, name, new))

    def wrap(self, owner: Any, name: str, replace: Callable[[Any], Function]) -> Any:
        original = getattr(owner, name)
        wrapper = _wrapper(owner, name, replace)
        if isinstance(original, MethodDescriptorType):
            wrapper = builtin.method(wrapper)
            hide_from_dynamo(type(wrapper).__get__)
        is_static = name == "__new__" or isinstance(inspect.getattr_static(owner, name, None), staticmethod)
        self.set(owner, name, staticmethod(wrapper) if is_static and isinstance(owner, type) else wrapper)
        return wrapper

    def wrap_builtin(self, owner: ModuleType, name: str, replace: Callable[[Any], Function]) -> Any:
        """The same for a module's function in C, where programs may tell it from one in Python."""
        self.set(owner, name, wrapper := builtin.function(_wrapper(owner, name, replace)))
        return wrapper

    def wrap_scriptable(self, owner: ModuleType, name: str, replace: Callable[[Any], Function]) -> Any:
        """The same for one that TorchScript may know, by its id."""
        scripted, original = _builtins._get_builtin_table(), getattr(owner, name)
        wrapper = self.wrap_builtin(owner, name, replace)
        if id(original) in scripted:
            scripted[id(wrapper)] = scripted[id(original)]
            self.on_undo(functools.partial(scripted.pop, id(wrapper)))
        return wrapper

    def rebind(self, forward: bool = True) -> None:
        """Follow `from torch import zeros` in the program's modules that have already loaded."""
        pairs = {id(old if forward else new): new if forward else old for old, new in self._pairs}
        ledger.rebind_copies(pairs, callers.is_program)

    def undo(self) -> None:
        while self._undo:
            self._undo.pop()()
        self.rebind(forward=False)


class Rehearsal(Swaps):
    """Notes what would be replaced, and replaces nothing."""

    def __init__(self) -> None:
        super().__init__()
        self.targets: list[tuple[object, str, object]] = []

    def set(self, owner: Any, name: str, new: Any) -> None:
        self.targets.append((owner, name, new))  # torch's tables know `new` by its id until `undo`


def enter(name: str, reason: str, patch: Callable[[Swaps], None], late: bool) -> None:
    """Applies a group of swaps as one row of the redirect."""
    swaps = Swaps()
    try:
        patch(swaps)
    except AttributeError as error:  # a torch that has moved something must still import
        swaps.undo()
        return ledger.record(f"redirect.{name}", "drifted", str(error))
    if late:
        swaps.rebind()
    ledger.record(f"redirect.{name}", "applied", reason, swaps.undo)


def _wrapper(owner: Any, name: str, replace: Callable[[Any], Function]) -> Any:
    original = getattr(owner, name)
    wrapper = functools.update_wrapper(replace(original), original)
    # pickle finds a function by these names.
    is_module = isinstance(owner, ModuleType)
    wrapper.__module__ = owner.__name__ if is_module else owner.__module__
    wrapper.__qualname__ = name if is_module else f"{getattr(owner, '__name__', '')}.{name}"
    hide_from_dynamo(wrapper)
    return wrapper
