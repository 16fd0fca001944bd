"""Puts offroad's kernels in place of torch's CPU kernels, below autograd, subclasses and modes."""

import ctypes
import functools
import os
import sys
import warnings
from collections.abc import Callable
from importlib import import_module
from typing import Any

import torch
from torch._C import DispatchKey, DispatchKeySet

from offroad.base import ledger, options, process
from offroad.ops._modes import hide_from_dynamo, plain_torch
from offroad.speedups import cpu

TARGET = "torch.ops.aten"

# By module of this package: the operators that it has a function for, with all their forms. A function returns
# None, with nothing written, to leave a call and any error in it to torch.
_ACCUMULATING = ("addmm", "baddbmm", "addbmm", "addmv")
_ATTENTION = "_scaled_dot_product_flash_attention_for_cpu"
_FOR_SLOW_HALVES = {
    "half.products": (
        "dot",
        *(f"{name}{form}" for name in ("mm", "bmm", "_addmm_activation") for form in ("", ".out")),
        *(f"{name}{form}" for name in _ACCUMULATING for form in ("", ".out", "_")),
    ),
    "half.convolutions": ("_convolution", "convolution_backward"),
    "half.attention": (_ATTENTION, f"{_ATTENTION}_backward"),
}
# For the other dtypes, in the module `routed`: the fewest items in the second argument that repay a trip through Python.
_ROUTED = {_ATTENTION: 1 << 16, "_grouped_mm": 1}
# A program draws once for each token, so these need no gate.
_UNGATED = {"multinomial": {torch.float32: "sampling"}}

# csrc/gate.cpp knows the layouts of torch up to this one. Without it, every dtype passes through Python.
_NEWEST_GATED = (2, 14)

# A kernel's own operators are no part of the program.
_ABOVE_KERNELS = functools.reduce(
    DispatchKeySet.add,
    (DispatchKey.AutogradFunctionality, DispatchKey.ADInplaceOrView),
    DispatchKeySet(DispatchKey.AutocastCPU),
)


@functools.cache
def _gate() -> Any:
    if tuple(map(int, torch.__version__.split(".")[:2])) > _NEWEST_GATED:
        return None
    try:
        module = import_module("offroad._gate")
    except ImportError:
        return None
    return module if module.attach(os.path.join(torch.__path__[0], "lib", "libtorch_cpu.so")) else None


@functools.cache
def _function(module: str, name: str) -> Callable[..., Any]:
    return getattr(import_module(f"{__package__}.{module}"), name.strip("_"))  # too slow to import with torch


def _kernel(operator: str, modules: dict[torch.dtype, str]) -> Callable[..., Any]:
    original = torch._C._dispatch_get_computed_kernel_for_dispatch_key(f"aten::{operator}", DispatchKey.CPU)
    name, is_finalizing, least_items = operator.partition(".")[0], sys.is_finalizing, _ROUTED.get(operator, 0)

    def replaced(module: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        with torch._C.DisableTorchFunction(), torch._C._ExcludeDispatchKeyGuard(_ABOVE_KERNELS):
            function = _function(module, name)
            if name.endswith("_"):
                kwargs = {**kwargs, "out": args[0], "in_place": True}
            if not process.forked:
                return function(*args, **kwargs)
            with plain_torch("cpu"):
                return function(*args, **kwargs)

    def kernel(keys: DispatchKeySet, *args: Any, **kwargs: Any) -> Any:
        # As the interpreter exits, modules lose their names.
        module = modules.get(getattr(args[0], "dtype", None))  # type: ignore[arg-type]
        if module == "routed" and args[1].numel() < least_items:
            module = None
        if module and not is_finalizing() and options.fast_linear:
            result = replaced(module, args, kwargs)
            if result is not None:
                return result
        return original.call_boxed(keys, *args, **kwargs)

    hide_from_dynamo(kernel)
    return kernel


def _modules(slow_halves: frozenset[torch.dtype]) -> dict[str, dict[torch.dtype, str]]:
    """By operator and dtype."""
    floats = (torch.float32, torch.float16, torch.bfloat16)
    found = {operator: dict.fromkeys(floats, "routed") for operator in _ROUTED}
    for module, operators in _FOR_SLOW_HALVES.items():
        for operator in operators if slow_halves else ():
            found.setdefault(operator, {}).update(dict.fromkeys(slow_halves, module))
    return found | _UNGATED


def _override(dtypes: frozenset[torch.dtype]) -> Callable[[], None]:
    """Returns what undoes it."""
    # Not torch.library.Library: that would refuse the program a kernel of its own for these operators.
    library: Any = torch._C._dispatch_library("IMPL", "aten", "", __file__, 0)
    # Nothing is to be taken apart at exit, under a thread that is still multiplying.
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(library))
    switches = []
    for operator, modules in _modules(dtypes).items():
        if f"aten/{operator}/CPU" in torch.library._impls:
            continue  # the program has its own
        name, _, overload = f"aten::{operator}".partition(".")
        if not torch._C._dispatch_has_kernel(f"aten::{operator}"):
            continue  # an older torch
        arguments = len(torch._C._get_schema(name, overload).arguments)
        gate = operator not in _UNGATED and _gate()
        switch = gate and gate.Switch(name, overload, arguments, DispatchKey.CPU.value)
        with warnings.catch_warnings(action="ignore"):  # that a kernel is overridden
            library.impl(operator, DispatchKey.CPU, _kernel(operator, modules), True)
        if switch:
            switch.open(operator, torch.float16 in dtypes, torch.bfloat16 in dtypes, _ROUTED.get(operator, 0))
            switches.append(switch)

    def undo() -> None:
        library.reset()
        for switch in switches:
            switch.close()

    return undo


def apply(name: str, late: bool) -> None:
    """Also called when `install` changes the option."""
    ledger.undo_within(TARGET)
    if not options.fast_linear:
        return
    reason = (
        "on the CPU, experts, unmasked attention and multinomial take offroad's ops where those are faster"
    )
    if dtypes := cpu.slow_halves():
        names = " and ".join(sorted(str(dtype).removeprefix("torch.") for dtype in dtypes))
        reason += f", and products, convolutions and attention in {names} run in float32"
    ledger.record(TARGET, "applied", f"{reason}; --no-speedups turns this off", _override(dtypes))
