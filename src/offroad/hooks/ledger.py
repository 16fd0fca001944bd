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
    adds: bool = False  # True if `replace` is given None for a target that is missing

    @property
    def target(self) -> str:
        return f"{self.module}.{self.attribute}"


class Drift(Exception):
    """Raised by `Patch.replace` when the original is not what the patch was written for."""


class Skip(Exception):
    """Raised by `Patch.replace` when the original needs no patch here."""


class Entry(NamedTuple):
    status: str  # applied, skipped or drifted
    reason: str
    undo: Callable[[], None] | None


entries: dict[str, Entry] = {}

# A package's re-export must not be patched twice.
_replacements: list[object] = []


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
    if original is None and (owner is None or not patch.adds):
        return record(
            patch.target, "skipped" if patch.optional else "drifted", "this version does not have it"
        )
    if any(original is replacement for replacement in _replacements):
        return
    try:
        if missing := [name for name in patch.parameters if name not in signature_of(original).parameters]:
            raise Drift(f"it has no parameter {missing[0]}")
        replacement = patch.replace(original)
    except (Drift, Skip) as why:
        return record(patch.target, "drifted" if isinstance(why, Drift) else "skipped", str(why))
    earlier = entries.get(patch.target)  # if another project has since replaced our replacement

    def undo() -> None:
        _replacements.remove(replacement)
        if original is None:
            delattr(owner, name)
        else:
            if getattr(owner, name, None) is replacement:
                setattr(owner, name, original)
            if replacement not in _replacements:
                _rebind(replacement, original)
        if earlier is not None and earlier.undo is not None:
            earlier.undo()

    _replacements.append(replacement)
    setattr(owner, name, replacement)
    if rebind and original is not None:
        # A function bound here under another name has callers of its own, with its own signature.
        own_name = getattr(original, "__name__", name)
        _rebind(original, replacement, but="" if own_name == name else own_name)
    record(patch.target, "applied", patch.reason, undo)


def _rebind(old: object, new: object, but: str = "") -> None:
    rebind_copies({id(old): new}, lambda module: not is_within(module, "offroad"), but)


def rebind_copies(by_id: dict[int, object], is_wanted: Callable[[str], bool], but: str = "") -> None:
    """Replaces these objects in the loaded modules that are wanted, except under the name `but`."""
    for module_name, module in list(sys.modules.items()):
        if issubclass(type(module), ModuleType) and is_wanted(module_name):
            # Not vars(): a lazy module would take that as its cue to load.
            namespace = ModuleType.__getattribute__(module, "__dict__")
            for name, value in list(namespace.items()):
                if id(value) in by_id and name != but:
                    namespace[name] = by_id[id(value)]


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
