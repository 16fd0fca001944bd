"""Products with rounded weights through a device's own kernels, which read each weight once and as it is stored."""

from dataclasses import dataclass
from functools import cache

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from offroad.base import devices
from offroad.ops import _devices
from offroad.ops.linear.call import GROUP, GROUPS, Call, is_int4
from offroad.ops.linear.rounding import Quantized, quantize

# CUDA's int8 kernel reads the weight again for every 16 rows, and uses no tensor cores.
_MOST_INT8_ROWS = {"cuda": 64}
_TILE = 32  # MPS takes no other multiples

# By a weight's codes, and then by dtype: its copy in the device's int4 layout.
_relaid = WeakIdKeyDictionary()


@dataclass(frozen=True)
class Int4:
    """A weight in the layout of its device's int4 kernel."""

    _codes: Tensor
    _steps: Tensor  # (groups, outputs, 2): each group's step, and an offset of zero
    shape: tuple[int, int]

    @property
    def nbytes(self) -> int:
        return self._codes.nbytes + self._steps.nbytes

    def linear(
        self,
        x: Tensor,
        bias: Tensor | None = None,
        gate: Tensor | None = None,
        dtype: torch.dtype | None = None,
    ) -> Tensor:
        rows = gated(x, gate).to(self._steps.dtype).contiguous()
        return finished(
            torch._weight_int4pack_mm(rows, self._codes, GROUP, self._steps), bias, dtype or x.dtype
        )


def gated(x: Tensor, gate: Tensor | None) -> Tensor:
    return x if gate is None else (x * torch.nn.functional.silu(gate.float())).to(x.dtype)


def finished(y: Tensor, bias: Tensor | None, dtype: torch.dtype) -> Tensor:
    return (y if bias is None else y + bias).to(dtype)


def _int4(weight: Quantized, device: torch.device, dtype: torch.dtype) -> Int4:
    assert weight._multipliers is not None
    depth = weight.shape[1]
    pairs = weight._codes.view(torch.uint8).unflatten(1, (-1, GROUP // 8, GROUPS, 4)).transpose(2, 3)
    pairs = pairs.flatten(1)[:, : depth // 2]
    pairs = (pairs << 4 | pairs >> 4).contiguous()  # torch has the first of a pair in the high bits
    steps = (weight._multipliers[:, : depth // GROUP] * weight._scales[:, None]).T.to(dtype)
    tiles = next(count for count in (8, 4, 2) if depth % (16 * count) == 0)
    return Int4(
        torch._convert_weight_to_int4pack(pairs.to(device), tiles),
        torch.stack([steps, torch.zeros_like(steps)], -1).contiguous().to(device),
        weight.shape,
    )


def int8_product(x: Tensor, call: Call) -> Tensor:
    """In fp32, since the kernels take scales in the dtype of x, and half precision would round them."""
    assert call.scales is not None
    return torch._weight_int8pack_mm(x.float().contiguous(), call.weight, call.scales.contiguous())


def _is_tiled(shape: tuple[int, ...]) -> bool:
    return all(size > 0 and size % _TILE == 0 for size in shape)


def takes_int8(call: Call) -> bool:
    x = call.x
    return (
        call.scales is not None
        and call.multipliers is None
        and not x.is_cpu
        and 0 < x.shape[0] <= _MOST_INT8_ROWS.get(x.device.type, x.shape[0])
        and _is_tiled(call.weight.shape)
        and call.weight.is_contiguous()
        and _has_int8(x.device.type)
    )


def int4_of(call: Call) -> Int4 | None:
    """The call's weight for the device's int4 kernel, if that takes it. It is laid out once, and kept."""
    x = call.x
    if not is_int4(call.multipliers) or x.is_cpu or x.shape[0] == 0 or call.dtype not in (None, x.dtype):
        return None
    shape = (call.weight.shape[0], x.shape[1])
    if not _is_tiled(shape) or not _has_int4(x.device, x.dtype):
        return None
    kept = _relaid.setdefault(call.weight, {})
    if x.dtype not in kept:
        assert call.scales is not None
        weight = Quantized(call.weight, call.scales, call.multipliers, shape)
        kept[x.dtype] = _int4(weight.to("cpu"), x.device, x.dtype)
    return kept[x.dtype]


def _has_kernels(kind: str, *names: str) -> bool:
    """Of its own: a device may send what it lacks to the CPU."""
    key = "Meta" if kind == "meta" else devices.row(kind).dispatch_key
    return bool(key) and all(
        torch._C._dispatch_has_kernel_for_dispatch_key(f"aten::{name}", key) for name in names
    )


@cache
def _has_int8(kind: str) -> bool:
    return _has_kernels(kind, "_weight_int8pack_mm")


@cache
def _has_int4(device: torch.device, dtype: torch.dtype) -> bool:
    """Its layouts and dtypes differ between devices and versions, so it is tried."""
    names = ("_convert_weight_to_int4pack", "_weight_int4pack_mm")
    if device.type == "meta" or not _has_kernels(device.type, *names) or _devices.predates_ampere(device):
        return False
    generator = torch.Generator("cpu").manual_seed(0)
    x, values = (
        torch.randn(rows, 256, generator=generator, dtype=torch.float32, device="cpu") for rows in (2, 64)
    )
    weight = quantize(values, 4)
    try:
        got = _int4(weight, device, dtype).linear(x.to(dtype).to(device)).cpu().float()
    except RuntimeError:
        return False
    want = x @ weight._values().T
    return got.shape == want.shape and bool((got - want).norm() < 0.02 * want.norm())


def bits_kept(bits: int, device: torch.device, dtype: torch.dtype) -> int | None:
    """The fewest bits, from those asked for, that the device multiplies by. None if it has no such kernel."""
    if device.type == "cpu" or (bits == 4 and _has_int4(device, dtype)):
        return bits
    return 8 if _has_int8(device.type) else None


def place(weight: Tensor, bits: int, device: torch.device, dtype: torch.dtype) -> Tensor | Quantized | Int4:
    """Rounds a weight that is on the CPU, and puts it on the device in a form that no call has to widen."""
    if device.type == "cpu":
        return quantize(weight, bits)
    kept = bits_kept(bits, device, dtype) if _is_tiled(weight.shape) else None
    rounded = quantize(weight, kept or bits)
    if kept is None:
        return rounded._values(dtype=dtype).to(device)
    return _int4(rounded, device, dtype) if kept == 4 else rounded.to(device)
