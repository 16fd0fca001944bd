"""Guesses at whether CUDA would have copied a tensor, and the warnings if they come to matter."""

import warnings
import weakref
from collections import Counter, defaultdict
from collections.abc import Callable
from types import FrameType
from typing import Any

import torch
from torch import Tensor

from offroad.base import report
from offroad.ops._modes import is_watched
from offroad.redirect import callsites, sides

_COPIED = (
    "offroad cannot tell whether this tensor was already on the device, so it made a copy, and one of the "
    "two was then written while the other lived. If it was on the device, CUDA would have changed both: "
    "remove this transfer. If it was on the host, the values are CUDA's."
)
_SHARED = (
    "offroad cannot tell whether this tensor was on the host, so it made no copy, and a write to the result "
    "changed the source too. If it was on the host, CUDA would have changed only the result: pass "
    "copy=True. If it was on the device, the values are CUDA's."
)
_CAST = (
    "offroad cannot tell whether this cast would have copied on CUDA, since float32 has taken float64's place, "
    "and its source or its result was then written while the other lived. To have a copy, add .clone(); to have "
    "none, remove the cast. `offroad run --device cpu` needs no guess."
)
_LOWERED = (
    "autocast('cuda') lowered this product, though a float32 tensor in it was made on the host. On CUDA it would "
    "have stayed in float32: move it out of the block. If the CPU is this program's device, there is nothing to do."
)

# Watching costs more than a small copy, and loops repeat themselves.
_MOST_OF_A_SHAPE, _MOST_SHAPES = 16, 256

_watched: defaultdict[tuple[str, int], Counter[torch.Size]] = defaultdict(Counter)
_warned: set[tuple[str, int]] = set()


def _watches(tensor: Tensor, frame: FrameType) -> bool:
    line = frame.f_code.co_filename, frame.f_lineno
    if line in _warned or is_watched():
        return False
    if len(counts := _watched[line]) >= _MOST_SHAPES:
        return False
    with torch._C.DisableTorchFunction():
        if tensor.is_nested:
            return False
        shape = tensor.shape
    counts[shape] += 1
    return counts[shape] <= _MOST_OF_A_SHAPE


def copy(tensor: Tensor, make: Callable[[], Tensor], frame: FrameType) -> Tensor:
    if type(tensor) not in sides.PLAIN or not _watches(tensor, frame):
        return make()
    # Inference tensors count no writes, so the copy is an ordinary one.
    needs_grad = torch.is_grad_enabled()
    with torch._C.DisableTorchFunction(), torch.inference_mode(False), torch.set_grad_enabled(needs_grad):
        made = make()
        # A write through `.data` is not counted either, but the line may show it.
        is_written = callsites.use(frame) is callsites.Use.WRITTEN
        _Pair(_COPIED, frame, (tensor, made), (tensor.untyped_storage(), made.untyped_storage()), is_written)
    return made


def alias(tensor: Tensor, frame: FrameType) -> Tensor:
    """For a line whose result is written. A second object shows whether the source has a holder of its own."""
    if type(tensor) is not Tensor or not _watches(tensor, frame):
        return tensor
    with torch._C.DisableTorchFunction():
        if tensor.requires_grad:
            return tensor
        made = tensor.detach()
        _Pair(_SHARED, frame, (tensor,), (tensor, made), tensor.is_inference())
    return made


def cast(tensor: Tensor, made: Tensor, frame: FrameType) -> Tensor:
    """For a cast to the dtype that the tensor has, which is to give `made`: the tensor itself, or a copy."""
    if not _watches(tensor, frame):
        return made
    with torch._C.DisableTorchFunction():
        if made is tensor and (tensor.requires_grad or type(made := tensor.detach()) is not type(tensor)):
            return tensor
        is_written = made.is_inference() and callsites.use(frame) is not callsites.Use.READ
        source = tensor if tensor._base is None else tensor._base
        _Pair(_CAST, frame, (tensor, made), (source, made), is_written)
    return made


def note_lowering(operands: Any) -> None:
    """Once: a program that was told of no GPU makes all its tensors on the host."""
    if "redirect.autocast.host" in report.events:
        return
    marked = [(x, sides.of_storage(s)) for x in operands if sides.is_marked(s := sides.storage_of(x))]
    if any(side is sides.DEVICE for _, side in marked):
        return
    with torch._C.DisableTorchFunction():
        is_hosts = any(side is sides.HOST and x.dtype is torch.float32 for x, side in marked)
    if is_hosts and (frame := callsites.caller()):
        line = frame.f_code.co_filename, frame.f_lineno
        reason = "autocast('cuda') lowered a product of host tensors at {}:{}".format(*line)
        report.event("redirect.autocast.host", "applied", reason, report.ATTENTION)
        warnings.warn_explicit(_LOWERED, RuntimeWarning, *line, module=frame.f_globals.get("__name__", ""))


def _counter(tensor: Tensor) -> Tensor:
    """A tensor whose version follows this one's, and which does not hold its memory."""
    counter = tensor.detach()
    if type(counter) is Tensor and counter.layout is torch.strided:
        counter.data = torch.empty(0, dtype=tensor.dtype, device=tensor.device)
    return counter


class _Pair:
    """Looks for writes when the first of a source and its result is freed, or at exit."""

    def __init__(self, message: str, frame: FrameType, tensors: Any, lives: Any, is_written: bool) -> None:
        with torch.inference_mode(False):
            counters = [_counter(each) for each in tensors if not each.is_inference()]
        self._versions = [(counter, counter._version) for counter in counters]
        self._message, self._module = message, frame.f_globals.get("__name__", "")
        self._line = frame.f_code.co_filename, frame.f_lineno
        source, result = lives
        self._finalizers = (
            weakref.finalize(source, self._check),
            weakref.finalize(result, self._check, is_written),
        )

    def _check(self, is_written: bool = False) -> None:
        for finalizer in self._finalizers:
            finalizer.detach()
        is_written = is_written or any(counter._version != version for counter, version in self._versions)
        if self._line in _warned or not is_written:
            return
        _warned.add(self._line)
        reason = "whether {}:{} copies a tensor was guessed, and a write followed".format(*self._line)
        report.event(f"redirect.transfer.{len(_warned)}", "applied", reason, report.ATTENTION)
        warnings.warn_explicit(self._message, RuntimeWarning, *self._line, module=self._module)
