"""FlashAttention's functions, in the form of the version played. Version 1's own names are always here."""

from typing import Any

from torch import Tensor

from offroad.catalog import versions
from offroad.shims import _flash1, _flash2, _flash2_older, flash_attn_2_cuda
from offroad.shims._operators import Operator, Operators

PUBLIC = [
    "flash_attn_func",
    "flash_attn_kvpacked_func",
    "flash_attn_qkvpacked_func",
    "flash_attn_varlen_func",
    "flash_attn_varlen_kvpacked_func",
    "flash_attn_varlen_qkvpacked_func",
    "flash_attn_with_kvcache",
]
_PRIVATE = [f"_flash_attn{layout}_{way}" for layout in ("", "_varlen") for way in ("forward", "backward")]
_UNPADDED = [f"flash_attn_unpadded{packing}_func" for packing in ("", "_kvpacked", "_qkvpacked")]
# Upstream's are torch operators, which its own autograd functions call. diffusers imports them.
_WRAPPED = [f"_wrapped{name}" for name in _PRIVATE]

KERNELS = [*PUBLIC, *_PRIVATE, *_UNPADDED]
__all__ = [*KERNELS, *_WRAPPED, "_get_block_size_n", "maybe_contiguous", "round_multiple"]  # noqa: PLE0604
OPERATORS = Operators(
    flash_attn={
        name: Operator(getattr(_flash2, name), writes=("dq", "dk", "dv") if name.endswith("backward") else ())
        for name in _PRIVATE
    }
)


def maybe_contiguous(x: Tensor | None) -> Tensor | None:
    return x if x is None or x.stride(-1) == 1 else x.contiguous()


def round_multiple(x: int, m: int) -> int:
    return -(-x // m) * m


def _get_block_size_n(device: Any, head_dim: int, is_dropout: bool, is_causal: bool) -> int:
    """Programs import it with a copy of upstream's test helpers, to lay out a dropout mask that is empty here."""
    return 128


def __getattr__(name: str) -> Any:
    is_first = versions.is_before("flash-attn", 2)
    if name in _UNPADDED or (is_first and name == "flash_attn_func"):
        return getattr(_flash1, name)
    if (
        name in ("flash_attn_cuda", "flash_attn_gpu") and not is_first
    ):  # xformers reads the extension from here
        return flash_attn_2_cuda
    if name in _WRAPPED and not is_first:
        return getattr(_flash2, name.removeprefix("_wrapped"))
    if name in KERNELS and not is_first:
        if versions.is_before("flash-attn", 2, 7):
            return _flash2_older.function(name, versions.text("flash-attn"))
        return getattr(_flash2, name)
    raise AttributeError(f"flash-attn {versions.text('flash-attn')} has no {name!r}")
