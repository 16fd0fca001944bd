"""Streams and events. All work goes to the device's one queue, in order, so no stream need wait."""

import time
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any, Self

import torch

from offroad.redirect import callers, target
from offroad.redirect.queries import answering
from offroad.redirect.swaps import Function, Swaps

REASON = "streams run in order on one queue, and events time it"


class StandIn:
    """Passes `isinstance` for torch's class, whose C++ half cannot exist without CUDA."""

    torch_class: type

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return self.torch_class

    def __repr__(self) -> str:
        return f"<offroad's {self.torch_class.__name__} on {target.kind()}>"


def constructing(ours: type[StandIn]) -> Callable[[Function], Function]:
    def replace(original: Function) -> Function:
        def __new__(cls: type, *args: Any, **kwargs: Any) -> Any:
            if cls is ours.torch_class and callers.program_is_calling() and target.claim():
                return ours(*args, **kwargs)
            return original(cls, *args, **kwargs)

        return __new__

    return replace


class Event(StandIn):
    torch_class = torch.cuda.Event

    def __init__(
        self,
        enable_timing: bool = False,
        blocking: bool = False,
        interprocess: bool = False,
        external: bool = False,
    ) -> None:
        if interprocess:
            raise NotImplementedError("an interprocess event needs CUDA")
        self._timed = enable_timing
        self._time: float | None = None

    def record(self, stream: Any = None) -> None:
        if self._timed:
            target.synchronize()
            self._time = time.perf_counter()

    def wait(self, stream: Any = None) -> None:
        pass

    def synchronize(self) -> None:
        target.synchronize()

    def query(self) -> bool:
        target.synchronize()
        return True

    def elapsed_time(self, end_event: "Event") -> float:
        if self._time is None or end_event._time is None:
            raise RuntimeError("both events must be made with enable_timing=True, and recorded")
        return (end_event._time - self._time) * 1e3


class Stream(StandIn):
    torch_class = torch.cuda.Stream

    def __init__(self, device: Any = None, priority: int = 0) -> None:
        self.device = target.device_at(target.index_of(device))
        self.priority = priority

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        pass

    # There is one queue, so every stream is the current one.
    def __eq__(self, other: object) -> bool:
        return type(other) is Stream

    def __hash__(self) -> int:
        return 0

    def wait_stream(self, stream: Any) -> None:
        pass

    def wait_event(self, event: Any) -> None:
        pass

    def record_event(self, event: Any = None) -> Any:
        event = Event() if event is None else event
        event.record(self)
        return event

    def synchronize(self) -> None:
        target.synchronize(self.device)

    def query(self) -> bool:
        self.synchronize()
        return True


def _for_ours(ours: Function, position: int = 0) -> Callable[[Function], Function]:
    """For a function that takes a stream: whoever calls, torch's own could not take one of ours."""

    def replace(original: Function) -> Function:
        def with_stream(*args: Any, **kwargs: Any) -> Any:
            given = (*args, *kwargs.values())[position : position + 1]
            return ours() if given and type(given[0]) is Stream else original(*args, **kwargs)

        return with_stream

    return replace


def patch(swaps: Swaps) -> None:
    for ours in (Stream, Event):
        swaps.wrap(ours.torch_class, "__new__", constructing(ours))
    for name in ("current_stream", "default_stream"):
        swaps.wrap(torch.cuda, name, answering(Stream))
    swaps.wrap(torch.cuda, "stream", _for_ours(nullcontext))
    swaps.wrap(torch.cuda, "set_stream", _for_ours(lambda: None))
    swaps.wrap(torch.Tensor, "record_stream", _for_ours(lambda: None, position=1))
