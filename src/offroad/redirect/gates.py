"""What a rewritten gate calls. Each function has the true answer, and the error that the gate raises."""

import sys
from typing import Any

from offroad.base import report
from offroad.redirect import advice, callers, fallbacks, remedies


def _target() -> Any:
    """None unless torch is loaded and redirected: importing this module must not import torch."""
    target = sys.modules.get("offroad.redirect.target")
    return target if target is not None and target.enabled else None


def _opens(error: str, is_request: bool = False) -> bool:
    """False if the program catches the gate's error, and so has a way without CUDA."""
    target = _target()
    if target.torch.compiler.is_compiling():
        return True
    gate = callers.outside_torch()
    if gate is None or fallbacks.is_caught(gate, (error,), far=not target.claimed):
        return False
    advice.withdraw(gate)
    if is_request:
        target.claim((error,))
    if "redirect.gates" not in report.events:
        where = f"{gate.f_code.co_filename}:{gate.f_lineno}"
        reason = f"the program's checks for CUDA pass, first at {where}"
        report.event("redirect.gates", "applied", reason, report.REPLACED)
    return True


def _stands_in(kind: Any) -> bool:
    """Whether that kind of device is the one that stands in for CUDA."""
    target = _target()
    if kind == target.kind():
        return True
    if kind == "cpu" and not target.torch.compiler.is_compiling() and (gate := callers.outside_torch()):
        remedies.note_closed_gate(gate, fallbacks.tree_of(gate.f_code.co_filename), target.kind())
        advice.watch_exits()
    return False


def is_cuda(tensor: Any, error: str) -> Any:
    truth, target = tensor.is_cuda, _target()
    if truth or target is None:
        return truth
    return _stands_in(getattr(getattr(tensor, "device", None), "type", None)) and _opens(error)


def device(value: Any, name: str, error: str) -> Any:
    """A device or its name, as `name` if it is the one that stands in for CUDA."""
    target = _target()
    if target is None:
        return value
    if isinstance(value, str):
        return name if _stands_in(value.partition(":")[0]) and _opens(error) else value
    if isinstance(value, target.torch.device) and _stands_in(value.type) and _opens(error):
        return target.torch.device(name)
    return value


def available(truth: Any, is_request: bool, error: str) -> Any:
    return truth or (_target() is not None and _opens(error, is_request))


def count(truth: int, is_request: bool, error: str) -> int:
    return _target().count() if not truth and _target() is not None and _opens(error, is_request) else truth


def indexed(value: Any, error: str) -> Any:
    """The argument of `torch.device(rank)`."""
    if type(value) is int and value >= 0 and _target() is not None and _opens(error):
        return f"cuda:{value}"
    return value


def status(value: Any, error: str) -> Any:
    """The argument of `SystemExit` or `exit`, which no hook is shown."""
    return advice.note_status(value)


def caught(value: Any) -> None:
    """An error that the program is about to read."""
    target = _target()
    if target is not None and not target.torch.compiler.is_compiling() and isinstance(value, Exception):
        remedies.amend(value)


_QUESTIONS: dict[str, Any] = {
    each.__name__: each for each in (is_cuda, device, available, count, indexed, status, caught)
}


def answer(question: str, *arguments: Any) -> Any:
    return _QUESTIONS[question](*arguments)
