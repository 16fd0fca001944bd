"""FlashInfer's tensor conventions, and checks on them."""

from collections.abc import Collection, Sequence

import torch
from torch import Tensor

from offroad.base.errors import InputError
from offroad.ops._checks import FLOATS, INTEGERS, is_expanded
from offroad.shims._extension import check_shape

FP8 = (torch.float8_e4m3fn, torch.float8_e5m2)

Cache = Tensor | tuple[Tensor, Tensor]


def check(
    name: str,
    value: Tensor,
    shape: Sequence[int | str] | None,
    dtypes: Collection[torch.dtype] = FLOATS,
    device: torch.device | None = None,
) -> None:
    """In `shape`, a string stands for any size."""
    if not isinstance(value, Tensor):
        raise InputError(f"{name} must be a tensor, not {type(value).__name__}")
    if shape is not None:
        check_shape(name, value, *shape)
    if value.dtype not in dtypes:
        raise InputError(f"{name} must have dtype {' or '.join(map(str, dtypes))}, not {value.dtype}")
    if device is not None and value.device != device:
        raise InputError(f"{name} must be on {device}, not {value.device}")


def check_indices(name: str, value: Tensor, size: int | str, device: torch.device | None = None) -> None:
    check(name, value, [size], INTEGERS, device)


def check_writable(**tensors: Tensor) -> None:
    for name, tensor in tensors.items():
        if is_expanded(tensor):
            raise InputError(f"{name} is written in place, so it cannot be an expanded view")


def check_choice(name: str, value: object, choices: Collection[str]) -> None:
    if value not in choices:
        raise InputError(f"{name} must be {' or '.join(map(repr, choices))}, not {value!r}")


def check_layout(kv_layout: str) -> None:
    check_choice("kv_layout", kv_layout, ("NHD", "HND"))


def dtype_of(name: str, value: str | torch.dtype) -> torch.dtype:
    dtype = getattr(torch, value, None) if isinstance(value, str) else value
    if dtype == torch.uint8:
        raise NotImplementedError(f"offroad does not support 4-bit floats, which {name} = {value} stands for")
    if dtype not in (*FLOATS, *FP8):
        raise InputError(f"{name} must name a floating-point dtype of 8 to 32 bits, not {value!r}")
    return dtype


def saturated(x: Tensor, dtype: torch.dtype) -> Tensor:
    """CUDA's conversion to fp8 stops at the largest number, where torch's may overflow."""
    if dtype in FP8:
        x = x.clamp(-torch.finfo(dtype).max, torch.finfo(dtype).max)
    return x.to(dtype)


def tokens_first(name: str, x: Tensor, kv_layout: str) -> Tensor:
    """Unpaged keys or values, as a view of (tokens, heads, dim)."""
    check_layout(kv_layout)
    axes = ["tokens", "heads"] if kv_layout == "NHD" else ["heads", "tokens"]
    check(name, x, [*axes, "dim"], (*FLOATS, *FP8))
    return x if kv_layout == "NHD" else x.transpose(0, 1)


def keys_and_values(cache: Cache, kv_layout: str) -> tuple[Tensor, Tensor]:
    """A paged cache, as two views of (pages, tokens, heads, dim). Pages of one token may lack that axis."""
    check_layout(kv_layout)
    parts = cache.unbind(1) if isinstance(cache, Tensor) and cache.dim() > 1 else cache
    if not (
        isinstance(parts, tuple | list)
        and len(parts) == 2
        and all(isinstance(part, Tensor) and part.dim() in (3, 4) for part in parts)
    ):
        axes = "tokens, heads" if kv_layout == "NHD" else "heads, tokens"
        raise InputError(
            f"paged_kv_cache must be a tensor of (pages, 2, {axes}, dim), or two of (pages, {axes}, dim)"
        )
    k, v = (x[:, None] if x.dim() == 3 else x if kv_layout == "NHD" else x.transpose(1, 2) for x in parts)
    return k, v
