"""Patches as rows: each is checked against the original, applied, and entered in the ledger."""

import inspect
import sys
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from offroad.base import ledger
from offroad.base.errors import Drift, Skip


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


# A package's re-export must not be patched twice.
_replacements: list[object] = []


def applying(rows: Callable[[str], Iterable[Patch]]) -> Callable[[str, bool], None]:
    """The `apply` that `catalog.patched` calls for, from a function that gives a loaded module's rows."""

    def apply_rows(module: str, late: bool) -> None:
        for row in rows(module):
            apply(row, rebind=late)

    return apply_rows


def original_of(function: Any) -> Any:
    """What a wrapper of ours has replaced. Any other function is its own original."""
    return function.__wrapped__ if any(function is each for each in _replacements) else function


def signature_of(function: Any) -> inspect.Signature:
    # A torch custom op keeps the function that it was made from.
    return inspect.signature(getattr(function, "_init_fn", function))


def apply(patch: Patch, rebind: bool = False) -> None:
    """With `rebind`, also replace the copies that other modules have already imported."""
    *path, name = patch.attribute.split(".")
    owner: Any = sys.modules[patch.module]
    for step in path:
        owner = getattr(owner, step, None)
    original = getattr(owner, name, None)
    if original is None and (owner is None or not patch.adds):
        return ledger.record(
            patch.target, "skipped" if patch.optional else "drifted", "this version does not have it"
        )
    if any(original is replacement for replacement in _replacements):
        return
    try:
        if missing := [name for name in patch.parameters if name not in signature_of(original).parameters]:
            raise Drift(f"it has no parameter {missing[0]}")
        replacement = patch.replace(original)
    except (Drift, Skip) as why:
        return ledger.record(patch.target, "drifted" if isinstance(why, Drift) else "skipped", str(why))
    earlier = ledger.entries.get(patch.target)  # if another project has since replaced our replacement

    def undo() -> None:
        _replacements.remove(replacement)
        if original is None:
            delattr(owner, name)
        else:
            if vars(owner).get(name) is replacement:
                setattr(owner, name, stored)
            if replacement not in _replacements:
                _rebind(replacement, original)
        if earlier is not None and earlier.undo is not None:
            earlier.undo()

    stored = vars(owner).get(name, original)  # of a class method, not the one that is bound to this class
    _replacements.append(replacement)
    setattr(owner, name, replacement)
    if rebind and original is not None:
        # A function bound here under another name has callers of its own, with its own signature.
        own_name = getattr(original, "__name__", name)
        _rebind(original, replacement, but="" if own_name == name else own_name)
    ledger.record(patch.target, "applied", patch.reason, undo)


def _rebind(old: object, new: object, but: str = "") -> None:
    ledger.rebind_copies({id(old): new}, lambda module: not ledger.is_within(module, "offroad"), but)
