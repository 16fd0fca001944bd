"""Decides which calls of a linear layer the linear op takes: those that it computes alike, and faster."""

from bisect import bisect_left
from functools import cache

import torch
from torch import Tensor
from torch.nn import functional

from offroad.base import options, report
from offroad.ops import _extension
from offroad.ops._checks import FLOATS
from offroad.ops._modes import in_transform, needing_gradients
from offroad.ops.linear import _op
from offroad.ops.linear.call import Call
from offroad.speedups import cpu

# Kinds of call, by the most rows in each.
_MOST_ROWS = (2, 11, 64)
_KINDS = ("1 or 2 rows", "3 to 11 rows", "12 to 64 rows", "over 64 rows")
_LEAST_SIZE = 64  # of either axis of a weight: the kernels work in blocks of that many


def by_the_op(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor | None:
    """The layer's output. None leaves the call, and any error in it, to torch."""
    if (
        _extension.module is None
        or options.backend == "portable"
        or x.is_nested
        or not (x.layout is weight.layout is torch.strided)
        or x.dim() == 0
        or functional.linear is not torch._C._nn.linear  # another project expects to see the call
    ):
        return None
    outputs, depth = weight.shape
    if x.shape[-1] != depth or depth < _LEAST_SIZE or outputs < _LEAST_SIZE or x.dtype not in FLOATS:
        return None
    if weight.stride(1) != 1:
        return None  # the rule below is for the other layout
    if torch.is_autocast_enabled("cpu"):  # which would round a copy of the weights
        x = x.to(torch.get_autocast_dtype("cpu"))
    elif weight.dtype is not x.dtype or (bias is not None and bias.dtype is not x.dtype):
        return None
    if needing_gradients((x, weight, bias)) or in_transform():
        return None
    if weight.untyped_storage().nbytes() < weight.storage_offset() * weight.itemsize + weight.nbytes:
        return None  # it may have been freed, as sharding does
    rows = x.reshape(-1, depth)
    if not is_faster(x.dtype, weight.dtype, rows.shape[0]):
        return None
    results = _op.native.run(Call(rows, weight, None, None, bias))  # type: ignore[union-attr]
    if type(results) is not tuple:
        return None
    report.count(("linear", "native", "cpu"))
    # Not a view: autograd refuses some in-place edits of those.
    return results[0].resize_(*x.shape[:-1], outputs)


def is_faster(dtype: torch.dtype, weight_dtype: torch.dtype, rows: int) -> bool:
    return _is_faster(dtype, weight_dtype, bisect_left(_MOST_ROWS, rows))


@cache
def _is_faster(dtype: torch.dtype, weight_dtype: torch.dtype, kind: int) -> bool:
    if weight_dtype not in FLOATS:
        return False
    native = _extension.module
    wins = kind < _kinds_won(
        dtype, dtype in cpu.slow_halves(), native.active_isa(), native.has_bf16_products()
    )
    dtypes = " by ".join(dict.fromkeys(str(each).removeprefix("torch.") for each in (dtype, weight_dtype)))
    status, who = ("applied", "offroad is faster") if wins else ("skipped", "torch is as fast or faster")
    report.event(f"linear ({dtypes}, {_KINDS[kind]})", status, f"{who} on such a CPU")
    return wins


def _kinds_won(dtype: torch.dtype, is_slow_half: bool, isa: str, has_bf16_products: bool) -> int:
    """How many of the kinds, from the fewest rows up, the op takes on such a CPU."""
    is_zen4 = isa == "avx512" and has_bf16_products  # or later: on x86, the op uses only AMD's bf16 products
    if is_slow_half or is_zen4:  # MKL's and oneDNN's best kernels are for Intel's AVX-512
        return 4
    if isa == "baseline":
        return 0
    if isa == "neon" or dtype is not torch.float32:
        return 2  # these wait on memory; for more rows, torch has matrix units
    return 3
