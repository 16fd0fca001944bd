"""Applies patches, records what became of each, and undoes them."""

import inspect
import sys
import warnings
from collections.abc import Callable
from types import ModuleType
from typing import Any, NamedTuple


class Patch(NamedTuple):
    module: str
    attribute: str  # dotted for a method
    replace: Callable[[Any], Any]  # from the original to its replacement
    reason: str
    parameters: tuple[str, ...] = ()  # that the original must still have
    optional: bool = False  # True if only some versions have the target

    @property
    def target(self) -> str:
        return f"{self.module}.{self.attribute}"


class Drift(Exception):
    """Raised by `Patch.replace` when the original is not what the patch was written for."""


class Entry(NamedTuple):
    status: str  # applied, skipped or drifted
    reason: str
    undo: Callable[[], None] | None


entries: dict[str, Entry] = {}

# By id, and held so that the ids stay unique. A package's re-export must not be patched twice.
_replacements: dict[int, object] = {}


def record(target: str, status: str, reason: str, undo: Callable[[], None] | None = None) -> None:
    entries[target] = Entry(status, reason, undo)
    if status == "drifted":
        warnings.warn(f"offroad did not patch {target}: {reason}", RuntimeWarning, stacklevel=1)


def signature_of(function: Any) -> inspect.Signature:
    # A torch custom op keeps the function that it was made from.
    return inspect.signature(getattr(function, "_init_fn", function))


def apply(patch: Patch, module: ModuleType, rebind: bool) -> None:
    """With `rebind`, also replace the copies that other modules have already imported."""
    *path, name = patch.attribute.split(".")
    owner: Any = module
    for step in path:
        owner = getattr(owner, step, None)
    original = getattr(owner, name, None)
    if original is None:
        return record(
            patch.target, "skipped" if patch.optional else "drifted", "this version does not have it"
        )
    if id(original) in _replacements:
        return
    try:
        if missing := [name for name in patch.parameters if name not in signature_of(original).parameters]:
            raise Drift(f"it has no parameter {missing[0]}")
        replacement = patch.replace(original)
    except Drift as drift:
        return record(patch.target, "drifted", str(drift))

    def undo() -> None:
        if getattr(owner, name, None) is replacement:
            setattr(owner, name, original)
        _rebind(replacement, original)
        del _replacements[id(replacement)]

    _replacements[id(replacement)] = replacement
    setattr(owner, name, replacement)
    if rebind:
        _rebind(original, replacement)
    record(patch.target, "applied", patch.reason, undo)


def _rebind(old: object, new: object) -> None:
    for module in list(sys.modules.values()):
        if issubclass(type(module), ModuleType):
            # Not vars(): a lazy module would take that as its cue to load.
            namespace = ModuleType.__getattribute__(module, "__dict__")
            for name in [name for name, value in list(namespace.items()) if value is old]:
                namespace[name] = new


def is_within(name: str, package: str) -> bool:
    return name == package or name.startswith(f"{package}.")


def undo_within(package: str) -> None:
    _undo([target for target in entries if is_within(target, package)])


def undo_all() -> None:
    _undo(list(entries))


def _undo(targets: list[str]) -> None:
    for target in reversed(targets):
        if undo := entries.pop(target).undo:
            undo()
