"""Chooses the parameters to round, and turns them into rounded weights where they stand."""

import weakref
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor, nn

from offroad.base import options
from offroad.ops._checks import FLOATS
from offroad.speedups.weights import accounts
from offroad.speedups.weights.store import Store, lock
from offroad.speedups.weights.tensor import Weight

_LEAST_SIDE, _LEAST_ITEMS = 64, 1 << 16
_LEAST_VOCABULARY = 30_000
_ELSEWHERE = "they are not floats on the CPU"


def _why_not(parameter: Tensor) -> str | None:
    if type(parameter) is not nn.Parameter:
        return "they are of a tensor subclass"
    if (
        parameter.dim() not in (2, 3)
        or min(parameter.shape[-2:]) < _LEAST_SIDE
        or parameter.numel() < _LEAST_ITEMS
    ):
        return "they are small, or are not matrices"
    if not parameter.is_cpu or parameter.dtype not in FLOATS or parameter.layout is not torch.strided:
        return _ELSEWHERE
    return None if parameter.is_contiguous() else "they are not contiguous"


def _by_columns(module: nn.Module, parameter: Tensor) -> bool | None:
    """Which way products will read it. If that is not known, it stays floats until the first one."""
    name = type(module).__name__.lower()
    if isinstance(is_transposed := getattr(module, "is_transposed", None), bool):  # transformers' experts
        return is_transposed
    if parameter.dim() == 3:
        return None
    if isinstance(module, nn.Linear | nn.Embedding) or "linear" in name:
        return False
    return True if name == "conv1d" else None  # transformers' name for a layer that is stored transposed


def _fewest_bits(module: nn.Module, parameter: Tensor) -> int:
    """Embeddings and heads lose the most to rounding. Only a vocabulary is large enough to repay 6 bits."""
    is_tall = len(parameter) >= 4 * parameter.shape[-1]
    if isinstance(module, nn.Embedding):
        return 6 if is_tall else 8
    return 6 if is_tall and len(parameter) >= _LEAST_VOCABULARY else 4


def adopt(module: nn.Module, parameter: Any, replaced: Any = None) -> None:
    if not isinstance(parameter, Tensor):
        return
    if why := _why_not(parameter):
        if why == _ELSEWHERE and parameter.is_meta and _by_columns(module, parameter) is not None:
            accounts.expect(parameter)
        return
    bits = 8 if options.weights == "int8" else _fewest_bits(module, parameter)
    with torch.inference_mode(False):
        weight = Weight.of(Store(parameter.detach(), bits, _by_columns(module, parameter)))
        weight.requires_grad_(parameter.requires_grad)
    if isinstance(replaced, Weight):
        weight.store.succeed(replaced.store)
    vars(weight).update(vars(parameter), _is_param=True)
    with suppress(RuntimeError):  # something holds it that cannot follow; the report lists it
        torch.utils.swap_tensors(parameter, weight)


def _row(name: str, parameter: Tensor) -> tuple[str, int, int, str | None]:
    size = parameter.numel() * parameter.element_size()
    if not isinstance(parameter, Weight):
        return name, size, size, _why_not(parameter) or "autograd or a weak reference holds them"
    store = parameter.store
    store.name = name
    store.settle()
    why = store.why_whole or "no product has read them yet" if isinstance(store.values, Tensor) else None
    return name, size, store.values.nbytes, why


def sweep(root: nn.Module, swept: "weakref.WeakSet[nn.Module]") -> None:
    """At a model's first call."""
    with lock:  # another thread's first call waits, since parameters cannot be swapped while it uses them
        for module in root.modules():
            for parameter in module._parameters.values():
                adopt(module, parameter)
        rows = [_row(name, x) for name, x in root.named_parameters() if not nn.parameter.is_lazy(x)]
        swept.update(module for module in root.modules() if type(module).__hash__ is not None)
    if any(isinstance(parameter, Weight) for parameter in root.parameters()):
        accounts.summarise(type(root).__name__, rows)
