"""All that a recorded step may depend on in Python, so that a change to any of it is seen before the next replay."""

import copyreg
import gc
import operator
import sys
import weakref
from collections import deque
from collections.abc import Callable, Sequence
from functools import partial
from types import BuiltinMethodType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from offroad.ops import _extension
from offroad.speedups.steps.trace import PLAIN, Unfit

_HOOKS = ("_forward_hooks", "_forward_pre_hooks")
# The tables of a module that only its gradients or its checkpoints depend on.
_IDLE = frozenset(
    name for name, value in vars(Module()).items() if isinstance(value, dict | set) and name not in _HOOKS
) - {"_parameters", "_buffers", "_modules"}
_ATOMS = (type(None), bool, int, float, str, bytes, torch.dtype, torch.device)
STANDARD = sys.stdlib_module_names - {"__main__"}
_MOST_OBJECTS = 200_000
_function_parts = operator.attrgetter("__code__", "__defaults__", "__kwdefaults__", "__dict__")


def _is_lazy_copy(tensor: Tensor) -> bool:
    return torch._C._has_storage(tensor) and torch._C._is_cow_tensor(tensor)  # type: ignore[attr-defined]


class Watch:
    """It holds the model's contents, and not the model. The hooks of `libraries` are trusted to do nothing."""

    def __init__(self, model: Module, libraries: frozenset[str], ignored: Any) -> None:
        self._libraries, self.trusted = libraries, libraries | STANDARD | {"torch", "offroad"}
        self._model, self._kind = weakref.ref(model), type(model)
        # What a snapshot cannot see: the class of an object, and what one holds outside a dict or a list.
        self._objects: list[Any] = []
        self._kinds: list[type] = []
        self._opaque: list[tuple[Callable[[Any], Sequence[Any]], Any, Sequence[Any]]] = []
        self._namespaces: list[ModuleType] = []
        self._entries: list[tuple[Any, ...]] = []
        self._tensors: list[Tensor] = []
        self._has_lazy_copies = False
        # A snapshot and its layouts borrow the entries and the tensors, so those are kept beside them.
        self._frozen: list[tuple[Any, list[Any], tuple[Tensor, ...], Any]] = []
        self._seen: set[Any] = {id(model), id(ignored)}
        hooks = (
            torch.nn.modules.module._global_forward_hooks,
            torch.nn.modules.module._global_forward_pre_hooks,
        )
        self._check_hooks(*hooks)
        self._visit_object(model, pending := list[Any](hooks))
        self._walk(pending)
        self.freeze()

    def freeze(self) -> None:
        entries, tensors, self._entries, self._tensors = self._entries, tuple(self._tensors), [], []
        if entries or tensors:
            native = _extension.module
            self._has_lazy_copies |= any(map(_is_lazy_copy, tensors))
            self._frozen.append((native.Snapshot(entries), entries, tensors, native.Layouts(tensors)))

    def has_changed(self, is_midway: bool = False) -> bool:
        """Programs seldom copy weights between two steps, so `is_midway` saves the time of looking for that."""
        looks = self._has_lazy_copies or not is_midway
        for snapshot, _, _, layouts in self._frozen:
            if snapshot.first_change() >= 0 or layouts.have_changed(looks):
                return True
        for read, value, held in self._opaque:
            if len(now := read(value)) != len(held) or any(map(operator.is_not, now, held)):
                return True
        same_types = _extension.module.have_types(self._objects, self._kinds)
        return not same_types or type(self._model()) is not self._kind

    def finish(self, views: list[Tensor]) -> None:
        """Takes a replay's own views. Of two lazy copies either may move, so both are watched."""
        self._tensors += [view for view in views if _is_lazy_copy(view)]
        self._seen.clear()
        self.freeze()

    def _check_hooks(self, *tables: dict[Any, Any]) -> None:
        for hook in (hook for table in tables for hook in table.values()):
            if str(getattr(hook, "__module__", "")).partition(".")[0] not in self._libraries:
                raise Unfit("a module has a hook")

    def _walk(self, pending: list[Any]) -> None:
        while pending:
            value = pending.pop()
            if isinstance(value, _ATOMS) or id(value) in self._seen:
                continue
            self._seen.add(id(value))
            if len(self._seen) > _MOST_OBJECTS:
                raise Unfit("the model holds too many objects to watch")
            if isinstance(value, dict):
                self._hold(value)
                pending += dict.values(value)
            elif isinstance(value, list | set):
                self._entries.append((value, *value))
                pending += value
            elif isinstance(value, tuple):
                pending += value
            elif type(value) in PLAIN:
                self._tensors.append(value)
            elif hasattr(type(value), "__array_interface__"):
                raise Unfit("the model holds a NumPy array, whose values cannot be watched")
            elif isinstance(value, ModuleType):
                if self._is_own(value.__name__):
                    self._namespaces.append(value)
            elif isinstance(value, type):
                if self._is_own(value.__module__):
                    self._visit_class(value, pending)
            elif isinstance(value, MethodType | BuiltinMethodType):
                pending += value.__self__, getattr(value, "__func__", None)
            elif isinstance(value, FunctionType):
                if self._is_own(value.__module__):
                    self._hold_opaque(_function_parts, value, pending)
            else:
                self._visit_instance(value, pending)

    def _is_own(self, module: Any) -> bool:
        return str(module).partition(".")[0] not in self.trusted

    def _visit_instance(self, value: Any, pending: list[Any]) -> None:
        kind = type(value)
        if isinstance(getattr(value, "__dict__", None), dict):
            self._visit_object(value, pending)
            self._objects.append(value)
            self._kinds.append(kind)
        has_slots = self._is_own(kind.__module__) and copyreg._slotnames(kind)  # type: ignore[attr-defined]
        if has_slots or isinstance(value, partial | deque):
            self._hold_opaque(gc.get_referents, value, pending)
        pending.append(kind)

    def _hold_opaque(self, read: Callable[[Any], Sequence[Any]], value: Any, pending: list[Any]) -> None:
        self._opaque.append((read, value, held := read(value)))
        pending += held

    def _hold(self, table: dict[Any, Any]) -> None:
        self._entries.append((table, *(part for item in dict.items(table) for part in item)))

    def _visit_object(self, value: Any, pending: list[Any]) -> None:
        fields = vars(value)
        self._hold(fields)
        if not isinstance(value, Module):
            pending += fields.values()
            return
        self._check_hooks(*(fields[name] for name in _HOOKS))
        pending += [item for name, item in fields.items() if name not in _IDLE]
        self._visit_class(type(value), pending)

    def _visit_class(self, kind: type, pending: list[Any]) -> None:
        for each in kind.__mro__[:-1]:
            if (key := (id(each), "class")) not in self._seen:
                self._seen.add(key)
                if is_own := self._is_own(each.__module__):
                    copyreg._slotnames(each)  # type: ignore[attr-defined]  # which a later copy would add to it
                self._hold(table := gc.get_referents(vars(each))[0])
                if is_own:
                    pending += [x for name, x in table.items() if callable(x) or not name.startswith("__")]

    def add_globals(self, code: CodeType, table: dict[str, Any], with_contents: bool) -> None:
        """The globals that this code names. They count from the next `freeze`."""
        values: list[Any] = []
        tables = [table]
        if with_contents:  # the program's modules that the model holds, or that this code may import
            named = (sys.modules.get(name) for name in code.co_names if self._is_own(name))
            tables += [vars(each) for each in (*self._namespaces, *named) if isinstance(each, ModuleType)]
        for each in tables:
            for name in code.co_names:
                if name not in each:
                    continue
                value = each[name]
                # `F.silu` is a name in another module's table.
                if isinstance(value, ModuleType) and all(vars(value) is not known for known in tables):
                    tables.append(vars(value))
                if (key := (id(each), name, with_contents)) not in self._seen:
                    self._seen.add(key)
                    self._entries.append((each, name, value, None))
                    values.append(value)
        if with_contents:
            for kind in [value for value in values if isinstance(value, type)]:
                self._visit_class(kind, values)
            self._walk(values)
