"""All that a recorded step may depend on in Python, so that a change to any of it is seen before the next replay."""

import array
import copyreg
import ctypes
import gc
import operator
import sys
import threading
import weakref
from collections import deque
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import _lru_cache_wrapper, partial
from types import BuiltinMethodType, CodeType, FunctionType, MappingProxyType, MethodType, ModuleType
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from offroad.ops import _extension
from offroad.speedups.steps.trace import PLAIN, Unfit, found
from offroad.speedups.weights.store import SEALED

_HOOKS = ("_forward_hooks", "_forward_pre_hooks")
# The tables of a module that only its gradients or its checkpoints depend on.
_IDLE = frozenset(
    name for name, value in vars(Module()).items() if isinstance(value, dict | set) and name not in _HOOKS
) - {"_parameters", "_buffers", "_modules"}
_ATOMS = (type(None), bool, int, float, str, bytes, torch.dtype, torch.device)
_BUFFERS = (array.array, bytearray, memoryview, ctypes.Array, ctypes._SimpleCData)
_WRAPPERS = (MappingProxyType, property, staticmethod, classmethod)
_LOOKING_UP = frozenset({"getattr", "hasattr", "globals", "vars"})
STANDARD = sys.stdlib_module_names - {"__main__"}
_MOST_OBJECTS = 200_000
_function_parts = operator.attrgetter("__code__", "__defaults__", "__kwdefaults__", "__dict__")


def _is_lazy_copy(tensor: Tensor) -> bool:
    return torch._C._has_storage(tensor) and torch._C._is_cow_tensor(tensor)  # type: ignore[attr-defined]


def _layout(tensor: Tensor) -> tuple[Any, ...]:
    """For a subclass or a dtype that the native module does not read."""
    with torch._C.DisableTorchFunction():
        storage = tensor.untyped_storage()._cdata
        return storage, tensor.storage_offset(), tensor.dtype, tensor.shape, tensor.stride()


class Watch:
    """It holds the model's contents, and not the model. The hooks of `libraries` are trusted to do nothing."""

    def __init__(
        self, model: Module, libraries: frozenset[str], ignored: Any, classes: Iterable[type] = ()
    ) -> None:
        self._libraries, self.trusted = libraries, libraries | STANDARD | {"torch", "offroad"}
        self._model, self._kind = weakref.ref(model), type(model)
        # What a snapshot cannot see: the class of an object, and what one holds outside a dict or a list.
        self._objects: list[Any] = []
        self._kinds: list[type] = []
        self._opaque: list[tuple[Callable[[Any], Sequence[Any]], Any, Sequence[Any]]] = []
        self._polled: list[tuple[Callable[[], Any], Any]] = []
        self.own_code: list[CodeType] = []  # the program's, that the step has run
        self._unread: list[Any] = []  # only such code would read these, so they wait for some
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
        for kind in (Tensor, *classes):
            self._visit_class(kind, pending)
        self._walk(pending)
        self.freeze()

    def poll(self, read: Callable[[], Any]) -> None:
        """Any other value from this function counts as a change."""
        self._polled.append((read, read()))

    def freeze(self) -> None:
        entries, tensors, self._entries, self._tensors = self._entries, tuple(self._tensors), [], []
        if entries or tensors:
            native = _extension.module
            self._has_lazy_copies |= any(map(_is_lazy_copy, tensors))
            self._frozen.append((native.Snapshot(entries), entries, tensors, native.Layouts(tensors)))
            for tensor, digest in zip(tensors, memoryview(native.layouts(tensors)).cast("q"), strict=True):
                if not digest and torch._C._has_storage(tensor) and not tensor.is_nested:
                    self.poll(partial(_layout, tensor))

    def has_changed(self, is_midway: bool = False) -> bool:
        """Programs seldom copy weights between two steps, so `is_midway` saves the time of looking for that."""
        looks = self._has_lazy_copies or not is_midway
        for snapshot, _, _, layouts in self._frozen:
            if snapshot.first_change() >= 0 or layouts.have_changed(looks):
                return True
        for read, value, held in self._opaque:
            if len(now := read(value)) != len(held) or any(map(operator.is_not, now, held)):
                return True
        for poll, before in self._polled:
            if poll() != before:
                return True
        same_types = _extension.module.have_types(self._objects, self._kinds)
        return not same_types or type(self._model()) is not self._kind

    def finish(self, views: list[Tensor]) -> None:
        """Takes a replay's own views. Of two lazy copies either may move, so both are watched."""
        self._tensors += [view for view in views if _is_lazy_copy(view)]
        self._seen.clear()
        self._unread.clear()
        self.freeze()

    def _check_hooks(self, *tables: dict[Any, Any]) -> None:
        for hook in (hook for table in tables for hook in table.values()):
            if str(getattr(hook, "__module__", "")).partition(".")[0] not in self._libraries:
                raise Unfit("a module has a hook")

    def _walk(self, pending: list[Any]) -> None:
        while pending or (self.own_code and self._unread):
            value = (pending or self._unread).pop()
            try:
                if not (isinstance(value, (_ATOMS, SEALED)) or id(value) in self._seen):
                    self._visit(value, pending)
            except Unfit:
                raise
            except Exception as error:  # as from a proxy
                raise Unfit(f"the model holds a {type(value).__name__}, which cannot be watched") from error

    def _visit(self, value: Any, pending: list[Any]) -> None:
        self._seen.add(id(value))
        if len(self._seen) > _MOST_OBJECTS:
            raise Unfit("the model holds too many objects to watch")
        if isinstance(value, dict):
            self._hold(value)
            pending += dict.values(value)
        elif isinstance(value, list | set):
            self._entries.append((value, *value))
            pending += value
        elif isinstance(value, tuple | frozenset):
            pending += value
        elif type(value) in PLAIN:
            self._tensors.append(value)
            self._unread.append(vars(value))
        elif hasattr(type(value), "__array_interface__"):
            raise Unfit("the model holds a NumPy array, whose values cannot be watched")
        elif isinstance(value, _BUFFERS):
            raise Unfit(f"the model holds a {type(value).__name__}, whose values cannot be watched")
        elif isinstance(value, ModuleType):
            if self._is_own(value.__name__):
                self._namespaces.append(value)
        elif isinstance(value, type):
            if self._is_own(value.__module__):
                self._visit_class(value, pending)
        elif isinstance(value, MethodType | BuiltinMethodType):
            pending += value.__self__, getattr(value, "__func__", None)
        elif isinstance(value, FunctionType):
            # `functools.wraps` gives a function another's module.
            if self._is_own(value.__module__) or self._is_own(value.__globals__.get("__name__")):
                self._hold_opaque(_function_parts, value, pending)
        elif isinstance(value, weakref.ref):
            if not isinstance(held := value(), torch.UntypedStorage):  # which would then be kept alive
                pending.append(held)
        elif isinstance(value, _WRAPPERS):
            pending += gc.get_referents(value)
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
        is_memo = isinstance(value, _lru_cache_wrapper) and self._is_own(value.__module__)
        if has_slots or is_memo or isinstance(value, partial | deque):
            self._hold_opaque(gc.get_referents, value, pending)
        if isinstance(value, threading.local):  # another thread has another table
            self._hold_opaque(lambda local: (vars(local),), value, pending)
        # A subclass with its own dispatch keeps its memory in attributes.
        if issubclass(kind, Tensor) and kind.__torch_dispatch__ is Tensor.__torch_dispatch__:
            self._tensors.append(value)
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
                copyreg._slotnames(each)  # type: ignore[attr-defined]  # which a later copy would add to it
                self._hold(table := gc.get_referents(vars(each))[0])
                held = pending if self._is_own(each.__module__) else self._unread
                held += [x for name, x in table.items() if callable(x) or not name.startswith("__")]

    def add_globals(self, code: CodeType, table: dict[str, Any], with_contents: bool) -> None:
        """The globals that this code names. They count from the next `freeze`."""
        values: list[Any] = []
        tables, spelt = [table], list[str]()
        if with_contents:
            self.own_code.append(code)
            if not _LOOKING_UP.isdisjoint(code.co_names):
                spelt += filter(str.isidentifier, found(code.co_consts, str))
            # The program's modules that the model holds, or that this code may import.
            named = (sys.modules.get(name) for name in code.co_names if self._is_own(name))
            tables += [vars(each) for each in (*self._namespaces, *named) if isinstance(each, ModuleType)]
        for each in tables:
            for name in (*code.co_names, *spelt):
                if name not in each:
                    if name in spelt:  # and so it must stay absent
                        self._entries.append((each, name, each, None))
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
        else:
            for value in values:
                self._hold_registry(value)

    def _hold_registry(self, value: Any) -> None:
        """A library's, such as that of attention functions, keeps its entries in itself or in its class."""
        kind = type(value)
        if issubclass(kind, Mapping) and kind.__module__.partition(".")[0] in self._libraries:
            for owner in (value, *kind.__mro__):
                for name, part in getattr(owner, "__dict__", {}).items():
                    if type(part) is dict and not name.startswith("__") and id(part) not in self._seen:
                        self._seen.add(id(part))
                        self._hold(part)
