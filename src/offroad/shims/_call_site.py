"""What a caller does with a result. A few functions changed how many values they return, and a caller
that takes the result apart on the spot shows which form it was written for."""

import dis
import sys
from types import CodeType

import torch

FIRST = -1

# Hashing a code object is slow, so the key is its id, and the value keeps it alive.
_known: dict[tuple[int, int], tuple[CodeType, int | None]] = {}
_MOST_KNOWN = 4096


def use() -> int | None:
    """For `a, b = f()` the number of names, and for `f()[0]`, FIRST, where f is the function that asks."""
    if torch.compiler.is_compiling():
        return None
    frame = sys._getframe(1).f_back
    if frame is None:
        return None
    key = id(frame.f_code), frame.f_lasti
    known = _known.get(key)
    if known is None:
        if len(_known) >= _MOST_KNOWN:
            _known.clear()
        known = _known[key] = frame.f_code, _read(frame.f_code, frame.f_lasti)
    return known[1]


def _read(code: CodeType, offset: int) -> int | None:
    steps = [step for step in dis.get_instructions(code) if step.opname != "EXTENDED_ARG"]
    at = sum(step.offset <= offset for step in steps) - 1
    if not steps[at].opname.startswith("CALL") or at + 2 >= len(steps):
        return None
    first, second = steps[at + 1 : at + 3]
    if first.opname == "UNPACK_SEQUENCE":
        return first.argval
    is_zero = (
        first.opname in ("LOAD_CONST", "LOAD_SMALL_INT") and first.argrepr in ("0", "") and first.argval == 0
    )
    return FIRST if is_zero and (second.opname == "BINARY_SUBSCR" or second.argrepr == "[]") else None
