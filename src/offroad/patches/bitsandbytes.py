"""On a CPU with AVX512-BF16, bitsandbytes repacks a 4-bit weight in place, for a kernel that is many times faster.

Checkpoints, merges, gradients and the weight's other holders then misread it. So that kernel gets a copy.
"""

import copy
import functools
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from offroad.base.patching import Patch, applying
from offroad.ops._modes import is_watched, needing_gradients

Function = Callable[..., Any]

_PACKED_ROWS = 32
_REASON = "a 4-bit weight keeps CUDA's layout, and the CPU's kernel gets a copy"


class _Packed(NamedTuple):
    codes: Tensor
    state: Any
    fingerprint: list[Tensor]


# By the state of each weight that a layer has asked to pack: None until its first product.
_packed = WeakIdKeyDictionary()


def _deferring(original: Function) -> Function:
    @functools.wraps(original)
    def pack(qweight: Tensor, quant_state: Any) -> Any:
        outputs, depth = quant_state.shape
        if outputs % _PACKED_ROWS == depth % quant_state.blocksize == 0:  # or the kernel would fail
            _packed.setdefault(quant_state, None)
        return qweight, quant_state

    return pack


def _fingerprint(codes: Tensor, state: Any) -> list[Tensor]:
    """By value, since a write through `.data` leaves no other trace."""
    sums = codes.view(state.shape[0], -1).view(torch.int64).sum(1)
    return [sums, state.absmax, *((state.state2.absmax, state.offset) if state.nested else ())]


def _current(codes: Tensor, state: Any) -> _Packed:
    fingerprint, kept = _fingerprint(codes, state), _packed[state]
    if kept is None or not all(map(torch.equal, fingerprint, kept.fingerprint)):
        pack = sys.modules["bitsandbytes.functional"]._convert_weight_packed_for_cpu.__wrapped__
        packed, packed_state = pack(codes, copy.copy(state))
        kept = _packed[state] = _Packed(packed, packed_state, [part.clone() for part in fingerprint])
    return kept


def _multiplying(original: Function) -> Function:
    @functools.wraps(original)
    def matmul_4bit(A: Tensor, B: Tensor, quant_state: Any, out: Any = None, bias: Any = None) -> Any:
        is_plain = A.is_cpu and A.numel() > 0 and B.storage_offset() == 0 and not needing_gradients((A, bias))
        if is_plain and not is_watched() and quant_state is not None and quant_state in _packed:
            B, quant_state, _ = _current(B.data, quant_state)
            A = A.contiguous()  # the kernel reads only the rows' stride
        return original(A, B, quant_state, out, bias)

    return matmul_4bit


def _rows(module: str) -> list[Patch]:
    if not hasattr(sys.modules["bitsandbytes.functional"], "_convert_weight_packed_for_cpu"):
        return []
    if module == "bitsandbytes.functional":
        return [Patch(module, "_convert_weight_packed_for_cpu", _deferring, _REASON)]
    return [Patch(module, "matmul_4bit", _multiplying, _REASON, ("A", "B", "quant_state", "out", "bias"))]


apply = applying(_rows)
