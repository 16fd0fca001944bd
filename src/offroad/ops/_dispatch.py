"""Chooses a back end for each call of an op, and counts the calls."""

import operator
import warnings
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cache
from types import ModuleType
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor, get_num_threads, is_grad_enabled, is_inference_mode_enabled
from torch._C import _increment_version, _is_alias_of  # type: ignore[attr-defined]
from torch._subclasses.fake_tensor import is_fake

from offroad.base import options, process, report
from offroad.ops import _extension, _library
from offroad.ops._extents import Extent, extent, overlap
from offroad.ops._modes import in_transform, is_watched, needing_gradients, plain_torch

CallT = TypeVar("CallT", bound=tuple[Any, ...])

# An op's outputs. One that was not asked for is None.
Results = tuple[Any, ...]

BY_NAME: dict[str, "Op[Any]"] = {}


def state_and_out(call: Any) -> tuple[Tensor, ...]:
    """What a recurrent op writes: its state if it updates it, and the caller's output tensor."""
    state = (call.state,) if call.update and call.state is not None else ()
    return state if call.out is None else (*state, call.out)


@dataclass(eq=False)
class Op(Generic[CallT]):
    """An op: its checks and back ends, all functions of a named tuple whose first field is a tensor."""

    name: str
    call_type: type[CallT]
    outputs: int
    check_shapes: Callable[[CallT], object]
    empty_results: Callable[[CallT], Results]
    portable: Callable[[CallT], Results]
    native: _extension.Kernel | None = None
    triton: ModuleType | None = None  # with `declines` and `run`, for calls with valid shapes
    # The portable back end runs this itself, since it needs what the check works out.
    check_values: Callable[[CallT], object] = lambda call: None
    # The fields that a call may write, and the tensors that a given call does write.
    writable: tuple[str, ...] = ()
    written: Callable[[CallT], tuple[Tensor, ...]] = lambda call: ()
    # What reports call it, if it is one step of another op.
    part_of: str = ""
    _traceable: _library.Traceable = field(init=False)
    _writable_bits: int = field(init=False)
    _run_if_apart: Callable[..., Any] | None = field(init=False)
    _key: tuple[str, str, str] = field(init=False)  # of its native calls, in the report

    def __post_init__(self) -> None:
        self._writable_bits = sum(1 << self.call_type._fields.index(name) for name in self.writable)  # type: ignore[attr-defined]
        self.part_of = self.part_of or self.name
        self._run_if_apart = getattr(_extension.module, f"{self.name}_if_apart", None)
        self._key = (self.part_of, "native", "cpu")
        self._traceable = _library.Traceable(self)
        BY_NAME[self.name] = self

    def __call__(self, call: CallT) -> Results:
        # Tracers cannot see through raw pointers, so they are shown a torch.library op.
        if is_watched():
            return self._traceable(call, bool(self.written(call)))
        # A decode step's usual call takes a short way, since the checks would cost as much as the kernel.
        if (
            self._run_if_apart
            and (written := self.written(call))
            and options.backend is None
            and getattr(call[0], "is_cpu", None) is True
            and not in_transform()
        ):
            results = self._run_if_apart(
                call, written, 1 if process.forked else get_num_threads(), is_grad_enabled()
            )
            if type(results) is tuple:
                if not is_inference_mode_enabled():
                    _increment_version(written)
                report.count(self._key)
                return results
        return self.dispatch(call)

    def as_result(self, call: CallT, out: Tensor) -> Tensor:
        """The caller's own output tensor, once written. Whatever gradient it had before is now wrong."""
        inputs = is_grad_enabled() and needing_gradients(call)
        return _library.refuse_backward(self.name, [out], inputs)[0] if inputs else out

    def why_not_native(self, call: CallT) -> str | None:
        if self.native is None:
            return "this op has no native kernel"
        if self._is_passed_over():
            return f"the {options.backend} back end was asked for"
        return self.native.declines(call)

    def _is_passed_over(self) -> bool:
        return options.backend == "portable" or (options.backend == "triton" and self.triton is not None)

    def dispatch(self, call: CallT) -> Results:
        skips_native = self.native is None or (options.backend is not None and self._is_passed_over())
        outcome = "" if skips_native else self.run_native(call)
        if not isinstance(outcome, str):
            key = self._key
        elif self.written(call) and (inputs := needing_gradients(call)):
            with torch.no_grad():
                results = self.dispatch(call)
            return _library.refuse_backward(self.name, results, inputs)
        else:
            if outcome:
                self._declined(call, outcome)
            backend, run = (
                ("triton", self.run_triton) if self._suits_triton(call) else ("portable", self.run_portable)
            )
            outcome, key = run(call), (self.part_of, backend, call[0].device.type)
        report.count(key)
        return outcome

    def run_native(self, call: CallT) -> Any:
        """The results, or why the kernel declines the call."""
        written = self.written(call)
        if written and _extension.module is not None:
            call = self._apart_from(written, call, _extension.module.overlapping)
        outcome = self.native.run(call) if self.native else self.why_not_native(call)
        if outcome is None:
            self.check_shapes(call)
            self.check_values(call)
            raise RuntimeError(f"offroad's native {self.name} refused a call that passes the checks")
        # So that autograd notices if it had saved what was written.
        if written and not is_inference_mode_enabled() and not isinstance(outcome, str):
            _increment_version(written)
        return outcome

    def copies_an_input(self, call: CallT) -> bool:
        """Whether `run_native` would, so that the bare kernel cannot take this call."""
        apart = self._apart_from(self.written(call), call, _extension.module.overlapping)
        return any(map(operator.is_not, call, apart))

    def _apart_from(self, written: tuple[Tensor, ...], call: CallT, overlapping: Callable[..., int]) -> CallT:
        """A kernel reads as it writes, so it gets a copy of an input that shares memory with what is written."""
        shared = overlapping(call, written)
        if not shared & ~self._writable_bits and shared.bit_count() <= len(written):
            return call
        out = getattr(call, "out", None)

        def needs_copy(at: int, value: Any) -> bool:
            if self._writable_bits >> at & 1:  # a state that this call only reads is an input
                # By its place, since one tensor may be given for two fields.
                marked = tuple.__new__(self.call_type, (*call[:at], ..., *call[at + 1 :]))
                return not any(target is ... for target in self.written(marked))  # type: ignore[comparison-overlap, unused-ignore]
            return not (at == 0 and _is_same_view(value, out))

        fields = (
            value.clone() if shared >> at & 1 and needs_copy(at, value) else value
            for at, value in enumerate(call)
        )
        return tuple.__new__(self.call_type, fields)

    def _suits_triton(self, call: CallT) -> bool:
        if self.triton is None or options.backend == "portable":
            return False
        self.check_shapes(call)
        reason = self.triton.declines(call)
        if reason and options.backend == "triton":
            raise _refusal("triton", self.name, reason)
        return reason is None

    def run_triton(self, call: CallT) -> Results:
        assert self.triton is not None
        written = self.written(call)
        results = self.triton.run(self._apart_from(written, call, _overlapping) if written else call)
        if not is_inference_mode_enabled():
            _increment_version(written)
        return results

    def run_portable(self, call: CallT) -> Results:
        self.check_shapes(call)
        if is_fake(call[0]):
            return self.empty_results(call)
        if call[0].is_cpu and any(map(_is_freed, call)):  # torch's own kernels would crash too
            raise RuntimeError(f"the storage of an input of {self.part_of} has been freed")
        written = self.written(call)
        with plain_torch(call[0].device.type, written):
            return self.portable(self._apart_from(written, call, _overlapping) if written else call)

    def _declined(self, call: CallT, reason: str) -> None:
        self.check_shapes(call)
        if options.backend == "native":
            raise _refusal("native", self.name, reason)
        if call[0].is_cpu and _extension.module is None:
            _warn_no_native()
        elif call[0].is_cpu:
            sentence = f"{self.part_of} took the portable back end, not the native one: {reason}"
            report.remark(f"offroad.ops.{self.part_of}", report.SLOW, sentence)


def _overlapping(call: tuple[Any, ...], written: tuple[Tensor, ...]) -> int:
    """A bit for each field whose bytes reach into those of a written tensor."""
    shared = 0
    for at, value in enumerate(call):
        if isinstance(value, Tensor):
            for target in written:
                if _is_alias_of(value, target):
                    shared |= overlap(_extent(value), _extent(target)) << at
    return shared


def _extent(tensor: Tensor) -> Extent:
    return extent(int(tensor.storage_offset()), tensor.shape, tensor.stride(), tensor.element_size())


def _is_same_view(first: Tensor, second: Any) -> bool:
    """Working in place needs no copy."""
    return (
        isinstance(second, Tensor)
        and _is_alias_of(first, second)
        and first.storage_offset() == second.storage_offset()
        and (first.shape, first.dtype) == (second.shape, second.dtype)
        and first.stride() == second.stride()
    )


def _is_freed(value: object) -> bool:
    if not (
        isinstance(value, Tensor)
        and type(value) in (Tensor, torch.nn.Parameter)
        and torch._C._has_storage(value)
    ):
        return False
    return value.numel() > 0 and value.untyped_storage().nbytes() == 0


def _refusal(backend: str, op: str, reason: str) -> RuntimeError:
    return RuntimeError(f"the {backend} back end was asked for, but it declines this {op}: {reason}")


@cache
def _warn_no_native() -> None:
    message = f"offroad is using its slower portable back end, not the native one: {_extension.why_missing}"
    report.remark("offroad._native", report.SLOW, message)
    warnings.warn(message, RuntimeWarning, stacklevel=1)
