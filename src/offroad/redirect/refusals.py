"""Notices when the program is told that there is no GPU. The answers stay torch's own."""

import sys
from typing import Any

import torch
from torch.multiprocessing.spawn import ProcessContext

from offroad.redirect import advice, callers, fallbacks, remedies, target
from offroad.redirect.swaps import Function, Swaps

REASON = "a program that is told of no GPU, and then fails, is advised to name a device"


def note_count() -> None:
    """The program has been given a device count of zero."""
    frame = callers.outside_torch()
    if frame is not None and callers.runs_program(frame) and not advice.was_told(frame):
        tree = fallbacks.tree_of(frame.f_code.co_filename)
        advice.note_refusal(frame, advice.starts_a_worker_for_each(tree, frame.f_lineno))


def _is_compiled(original: Function) -> Function:
    """`is_available` calls this first. It is not itself replaced, since the compiler knows it by identity."""

    def is_compiled() -> bool:
        asking = sys._getframe(1)
        if asking.f_code.co_name == "is_available" and asking.f_back and callers.runs_program(asking.f_back):
            advice.note_refusal(asking.f_back)
        return original()

    return is_compiled


def _process_context(original: Function) -> Function:
    """Both `spawn` and `start_processes` make one of these."""

    def __init__(self: Any, processes: list[Any], *args: Any, **kwargs: Any) -> None:
        if not processes and target.enabled:
            advice.advise("started no workers")
        original(self, processes, *args, **kwargs)

    return __init__


class _NoCuda(AssertionError, RuntimeError):
    """torch's CPU build raises the first, and its CUDA build the second."""


def _starting(original: Function) -> Function:
    """A fallback that was written for the other build is a fallback on this one too."""

    def _lazy_init() -> None:
        try:
            original()
        except AssertionError as error:
            if target.claimed or not fallbacks.expects_cudas_build:
                raise
            raise _NoCuda(*error.args) from None

    return _lazy_init


def _on_claim() -> None:
    if target.kind() != "cpu":
        remedies.note_accelerator(target.kind())
        advice.watch_exits()


def patch(swaps: Swaps) -> None:
    target.on_claim.append(_on_claim)
    swaps.on_undo(advice.start())
    swaps.wrap(torch.cuda, "_lazy_init", _starting)
    swaps.wrap(torch.cuda, "_is_compiled", _is_compiled)
    swaps.wrap(ProcessContext, "__init__", _process_context)
