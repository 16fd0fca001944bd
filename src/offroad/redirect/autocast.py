"""CUDA's autocast, in every spelling: they all end in one class."""

import threading
import warnings
from typing import Any

import torch
from torch.amp import autocast_mode

from offroad.redirect import target
from offroad.redirect.swaps import Function, Swaps

# TorchScript compiles the wrapped methods from their original source, but with this module's names.
_dtype = torch.dtype

REASON = "autocast('cuda') applies to the device, once the program uses CUDA"


class _Region:
    """One entry into a CUDA autocast block."""

    def __init__(self, enabled: bool, dtype: torch.dtype) -> None:
        self.enabled, self.dtype = enabled, dtype
        self.before: tuple[str, bool, torch.dtype] | None = None

    def engage(self) -> None:
        kind = target.kind()
        # CUDA's own flag is what torch.is_autocast_enabled() reads.
        torch.set_autocast_enabled("cuda", self.enabled)
        if kind == "npu" and not hasattr(target.module(), "get_amp_supported_dtype"):
            if self.enabled and self.dtype != torch.float32:
                warnings.warn("this npu has no autocast, so tensors keep their own precision", stacklevel=4)
            return
        self.before = kind, torch.is_autocast_enabled(kind), torch.get_autocast_dtype(kind)
        # Set directly: the class refuses float32 off CUDA, where programs use it to cast upwards.
        torch.set_autocast_enabled(kind, self.enabled)
        if self.enabled:
            torch.set_autocast_dtype(kind, self.dtype)

    def release(self) -> None:
        if self.before is not None:
            kind, enabled, dtype = self.before
            torch.set_autocast_enabled(kind, enabled)
            torch.set_autocast_dtype(kind, dtype)


class _Open(threading.local):
    def __init__(self) -> None:
        self.regions: list[_Region] = []


_open = _Open()


def _init(original: Function) -> Function:
    def __init__(
        self: Any, device_type: str, dtype: Any = None, enabled: bool = True, cache_enabled: Any = None
    ) -> None:
        ours = target.enabled and device_type == "cuda"
        original(self, device_type, dtype, enabled and not ours, cache_enabled)
        if ours:
            self._offroad_enabled = enabled

    return __init__


def _enter(original: Function) -> Function:
    def __enter__(self: Any) -> Any:
        result = original(self)
        if hasattr(self, "_offroad_enabled"):
            _open.regions.append(_Region(self._offroad_enabled, self.fast_dtype))
            if target.claimed:
                _open.regions[-1].engage()
        return result

    return __enter__


def _exit(original: Function) -> Function:
    def __exit__(self: Any, exc_type: Any, exc_val: Any, exc_tb: Any) -> Any:
        if hasattr(self, "_offroad_enabled") and _open.regions:
            _open.regions.pop().release()
        return original(self, exc_type, exc_val, exc_tb)

    return __exit__


def _cast(original: Function) -> Function:
    """`custom_fwd(cast_inputs=...)` casts only the tensors on the device that it names."""

    def cast(value: Any, device_type: str, dtype: torch.dtype) -> Any:
        return original(
            value, target.kind() if target.claimed and device_type == "cuda" else device_type, dtype
        )

    return cast


def _catch_up() -> None:
    """The program's first use of CUDA may be inside a block."""
    for region in _open.regions:
        region.engage()


def patch(swaps: Swaps) -> None:
    for name, replace in {"__init__": _init, "__enter__": _enter, "__exit__": _exit}.items():
        swaps.wrap(autocast_mode.autocast, name, replace)
    swaps.wrap(autocast_mode, "_cast", _cast)
    target.on_claim.append(_catch_up)
