"""On a CPU with AVX512-BF16, bitsandbytes repacks a 4-bit weight in place at its first product.

That kernel is many times faster than the other, so it stays. But bitsandbytes then dequantizes the weight as if it had
CUDA's layout, and unpacks it for a checkpoint with its scales rounded and transposed.
"""

import copy
import functools
from collections.abc import Callable
from typing import Any

from offroad.base.patching import Patch, applying

Function = Callable[..., Any]

_BEFORE = "_offroad_unpacked"  # the fields of a packed weight's state, as they were
_PACKED_ROWS = 32


def _packing(original: Function) -> Function:
    @functools.wraps(original)
    def pack(qweight: Any, quant_state: Any, block_n: int = _PACKED_ROWS) -> Any:
        outputs, depth = quant_state.shape
        if outputs % block_n or depth % quant_state.blocksize:  # it would fail, where CUDA does not
            return qweight, quant_state
        before = vars(quant_state).copy()
        packed, state = original(qweight, quant_state, block_n)
        setattr(state, _BEFORE, before)
        return packed, state

    return pack


def _unpacking(original: Function) -> Function:
    @functools.wraps(original)
    def unpack(packed_weight: Any, quant_state: Any, block_n: int = _PACKED_ROWS) -> Any:
        qweight, state = original(packed_weight, quant_state, block_n)
        if before := getattr(state, _BEFORE, None):
            state.__dict__ = before.copy()
        return qweight, state

    return unpack


def _dequantizing(original: Function) -> Function:
    @functools.wraps(original)
    def dequantize_4bit(A: Any, quant_state: Any = None, *args: Any, **kwargs: Any) -> Any:
        if getattr(quant_state, "packing_format_for_cpu", False):
            unpack = original.__globals__["_convert_weight_packed_for_cpu_inverse"]
            is_transposed = A.stride(0) == 1
            A, quant_state = unpack(A.t() if is_transposed else A, copy.copy(quant_state))
            A = A.t() if is_transposed else A
        return original(A, quant_state, *args, **kwargs)

    return dequantize_4bit


def _rows(module: str) -> list[Patch]:
    edits = {
        "_convert_weight_packed_for_cpu": _packing,
        "_convert_weight_packed_for_cpu_inverse": _unpacking,
        "dequantize_4bit": _dequantizing,
    }
    reason = "a weight that is packed for the CPU keeps its values"
    return [Patch(module, name, replace, reason, optional=True) for name, replace in edits.items()]


apply = applying(_rows)
