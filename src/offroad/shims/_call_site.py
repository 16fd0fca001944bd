"""What a caller does with a result. A few functions changed how many values they return, and a caller
that takes the result apart on the spot shows which form it was written for."""

import dis
import sys
from types import CodeType

import torch

FIRST, FIRST_UNFLATTENED = -1, -2

# Hashing a code object is slow, so the key is its id, and the value keeps it alive.
_known: dict[tuple[int, int], tuple[CodeType, int | None]] = {}
_MOST_KNOWN = 4096


def use() -> int | None:
    """For `a, b = f()` the number of names, where f is the function that asks.

    For `f()[0]` it is FIRST, and for `f()[0].unflatten(...)`, FIRST_UNFLATTENED.
    """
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
    call = steps[at]
    if not call.opname.startswith("CALL") or at + 3 >= len(steps):
        return None
    # The functions that ask take several arguments. This is another's result, as in `list(map(f, ...))`.
    if call.opname != "CALL_FUNCTION_EX" and call.argval == 1:
        return None
    first, second, third = steps[at + 1 : at + 4]
    if first.opname == "UNPACK_SEQUENCE":
        return first.argval
    is_zero = (
        first.opname in ("LOAD_CONST", "LOAD_SMALL_INT") and first.argrepr in ("0", "") and first.argval == 0
    )
    if not (is_zero and (second.opname == "BINARY_SUBSCR" or second.argrepr == "[]")):
        return None
    is_unflattened = third.opname in ("LOAD_ATTR", "LOAD_METHOD") and third.argval == "unflatten"
    return FIRST_UNFLATTENED if is_unflattened else FIRST
