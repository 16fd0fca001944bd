"""The device that stands in for CUDA, and whether the program has asked for CUDA yet."""

import os
from collections.abc import Callable
from typing import Any

import torch

from offroad.base import devices, options, process, report
from offroad.ops import _devices
from offroad.probe import gpus
from offroad.redirect import callers, fallbacks

# Whether torch is patched. Copies of the wrappers outlive `uninstall`.
enabled = False

# Whether the program has named a device, or done something that fails without CUDA. Until then it may be one that
# works without offroad, so whatever works without CUDA, such as autocast, stays as it is.
claimed = False
on_claim: list[Callable[[], None]] = []

_kind: str | None = None


def reset(enable: bool) -> None:
    global enabled, claimed, _kind
    enabled, claimed, _kind = enable, False, None
    on_claim.clear()


def is_available(kind: str) -> bool:
    if kind == "cuda":
        # is_available() would start the driver, which breaks forks and fixes CUDA_VISIBLE_DEVICES.
        return torch.cuda.device_count() > 0 and not gpus.fault()
    return _devices.count(kind) > 0


def require(kind: str) -> None:
    if kind == "cuda" and (why := gpus.fault()):
        raise RuntimeError(f"the device cuda was asked for, but {why}")
    if not is_available(kind):
        raise RuntimeError(
            f"the device {kind} was asked for, but torch {torch.__version__} finds none; "
            "`offroad doctor` lists this machine's devices"
        )


def kind() -> str:
    """Chosen at first use, since a plug-in may add its device after torch has loaded."""
    global _kind
    if _kind is None:
        if options.device == "auto":
            _kind = next(filter(is_available, (*devices.ACCELERATORS[1:], "cpu")))
        else:
            require(options.device)
            _kind = options.device
    return _kind


kind._dynamo_marked_constant = True  # type: ignore[attr-defined]  # for gates in compiled code


def module() -> Any:
    return getattr(torch, kind())


def has_indices() -> bool:
    return devices.row(kind()).has_indices


def dispatch_key() -> str:
    return devices.row(kind()).dispatch_key


def count() -> int:
    return module().device_count()


def claim(errors: tuple[str, ...] = ("AssertionError", "RuntimeError"), is_question: bool = False) -> bool:
    """Note a request that fails without CUDA. False if it should fail, since the program expects that."""
    if claimed or not enabled:
        return claimed
    frame = callers.outside_torch()
    if frame is not None and fallbacks.is_caught(frame, errors, is_question=is_question):
        return False
    return _grant()


def _grant() -> bool:
    global claimed
    report.event(
        "redirect.device", "applied", f"the program asked for cuda, and got {kind()}", report.REPLACED
    )
    claimed = True
    if options.device == "auto":
        if process.ASKED not in os.environ:  # or a parent has said so
            gpus.announce()
        os.environ[process.ASKED] = kind()
    for action in on_claim:
        action()
    return True


def has_asked() -> bool:
    """Naming a device is asking, and so is a parent's request. A plug-in may add its device after torch has loaded."""
    if claimed or not enabled:
        return claimed
    named = os.environ.get(process.ASKED) if options.device == "auto" else options.device
    return named is not None and is_available(named) and _grant()


def names_cuda(device: object) -> bool:
    if isinstance(device, torch.device):
        return device.type == "cuda"
    if isinstance(device, str):
        return device.startswith("cuda")
    # -1 is what get_device() gives on the CPU.
    return type(device) is int and (device >= 0 or (device == -1 and claimed and kind() == "cpu"))


def index_of(device: Any) -> int | None:
    return device if device is None or isinstance(device, int) else torch.device(device).index


def device_at(index: int | None) -> torch.device:
    if not has_indices():  # the one device serves every index, so that each rank has one
        return torch.device(kind())
    if index is not None and index >= count():
        raise RuntimeError(f"cuda:{index} would be {kind()}:{index}, but the device count is {count()}")
    return torch.device(kind()) if index is None else torch.device(kind(), index)


def is_faked() -> bool:
    """Fake CUDA tensors need no GPU. The compiler's, though, must be on the device that will run."""
    in_fake_mode = torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE) is not None
    return in_fake_mode and torch._guards.TracingContext.try_get() is None


def translate(device: Any) -> Any:
    """The device to use for one that may name CUDA; the same object if it is to be left alone."""
    if not names_cuda(device) or is_faked():
        return device
    index = index_of(device)  # torch raises here for a malformed name
    return device_at(index) if claim() else device


def synchronize(device: Any = None) -> None:
    if hasattr(module(), "synchronize"):  # a device without it has no queue
        module().synchronize(*(() if kind() == "mps" else (device_at(index_of(device)),)))
