"""Keeps transformers from taking offroad's apex for one that can train."""

import functools
from collections.abc import Callable

from offroad.base.patching import Patch, applying
from offroad.catalog import installed


def _unless_ours(original: Callable[[], bool]) -> Callable[[], bool]:
    @functools.wraps(original)
    def is_apex_available() -> bool:
        return not installed.is_stand_in("apex") and original()

    return is_apex_available


def rows(module: str) -> list[Patch]:
    reason = "Trainer would import apex.amp, which offroad lacks"
    return [Patch(module, "is_apex_available", _unless_ours, reason, optional=True)]


apply = applying(rows)
