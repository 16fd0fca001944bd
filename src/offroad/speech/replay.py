"""Replays decode steps as CUDA graphs: launching a step's thousands of kernels takes longer than running them."""

import warnings
from collections.abc import Callable, Hashable
from contextlib import nullcontext
from typing import Any, NamedTuple

import torch
from torch import Tensor

_MOST_GRAPHS = 64


class _Captured(NamedTuple):
    graph: Any
    rows: Tensor
    result: Tensor


class Replayed:
    """`step(rows, bounds)`, captured for each batch size and bounds. A result lasts until the next call."""

    def __init__(self, step: Callable[[Tensor, Any], Tensor]) -> None:
        self._step = step
        self._is_possible = True
        self._stream: Any = None
        self.forget()

    def forget(self) -> None:
        """Call this when a tensor that the step uses has moved."""
        self._warm: set[Hashable] = set()
        self._graphs: dict[Hashable, _Captured] = {}

    def __call__(self, rows: Tensor, bounds: Hashable) -> Tensor:
        key = (len(rows), bounds)
        with torch.cuda.device(rows.device) if rows.is_cuda else nullcontext():
            # A step changes state, so the first real one is the warm-up that compiles and probes.
            if self._is_possible and key in self._warm and key not in self._graphs:
                self._capture(key, rows.clone(), bounds)
            self._warm.add(key)
            if (captured := self._graphs.get(key)) is None:
                return self._step(rows, bounds)
            captured.rows.copy_(rows)
            captured.graph.replay()
            return captured.result

    def _capture(self, key: Hashable, rows: Tensor, bounds: Hashable) -> None:
        if len(self._graphs) == _MOST_GRAPHS:
            del self._graphs[next(iter(self._graphs))]
        graph = torch.cuda.CUDAGraph()
        pool = next((captured.graph.pool() for captured in self._graphs.values()), None)
        if self._stream is None:  # graphs share a pool's memory only if they were captured on one stream
            self._stream = torch.cuda.Stream()
        try:
            with (
                # When a capture fails, torch does not go back to the caller's stream.
                torch.cuda.stream(self._stream) if rows.is_cuda else nullcontext(),
                # The program's other threads may be using CUDA meanwhile.
                torch.cuda.graph(graph, pool, self._stream, capture_error_mode="thread_local"),
            ):
                result = self._step(rows, bounds)
        except RuntimeError as error:  # a capture runs nothing, so no state is half written
            self._is_possible = False
            warnings.warn(
                f"offroad speaks more slowly, without CUDA graphs: {error}", RuntimeWarning, stacklevel=1
            )
        else:
            self._graphs[key] = _Captured(graph, rows, result)
