"""Attention in Triton, for GPUs. Unlike the portable back end, it reads only the keys that a sequence holds."""

import os
from contextlib import AbstractContextManager, nullcontext
from functools import cache
from importlib import import_module
from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor

from offroad.base import devices, options
from offroad.ops import _devices
from offroad.ops._modes import in_transform, needing_gradients
from offroad.ops.attention import decode, sdpa, validate
from offroad.ops.attention.call import FP8, Call

_LARGEST_HEAD = 256
_MOST_ROWS = 1 << 30  # of (sequence, token, head), so that programs can be counted in 32 bits
_TENSOR_CORES_GAIN = 8  # a T4's rate with them over its rate in fp32
_PLAIN = (Tensor, torch.nn.Parameter)

# By device, dtype and head sizes: how the self-check failed, or None.
_faults: dict[tuple[Any, ...], str | None] = {}


def _is_interpreted() -> bool:
    return os.environ.get("TRITON_INTERPRET") == "1"


@cache
def _is_installed() -> bool:
    return find_spec("triton") is not None


def declines(call: Call) -> str | None:
    """Why a call with valid shapes is not for this back end."""
    q = call.q
    if _is_interpreted():
        if not (q.is_cpu and options.backend == "triton"):
            return "Triton's interpreter is on, which is for tests"
    elif not devices.row(q.device.type).has_triton:
        return f"it needs a GPU, but the tensors are on {q.device.type}"
    if not _is_installed():
        return "Triton is not installed"
    if reason := unsupported(call):
        return reason
    if options.backend != "triton" and _devices.predates_ampere(q.device) and _suits_sdpa(call):
        return "below capability 8.0 it uses no tensor cores, so SDPA is faster for a prefill"
    return None if q.is_cpu else _selfcheck_fault(call)


def _suits_sdpa(call: Call) -> bool:
    """A prefill that a fused kernel takes, unless that would read a cache which may be nearly empty."""
    queries = min(call.q.shape[-3], call.max_seqlen_q or _MOST_ROWS)
    knows_keys = call.seqlens_k is None or call.max_seqlen_k is not None
    return (
        queries > decode.MOST_QUERIES
        and (knows_keys or decode.reach(call) <= _TENSOR_CORES_GAIN * queries)
        and sdpa.computes(call)
        and sdpa.takes_masks(call)
    )


def unsupported(call: Call) -> str | None:
    if call.q.dtype == FP8 or call.qv is not None:
        return "it takes neither fp8 nor qv"
    if max(call.q.shape[-1], call.v.shape[-1]) > _LARGEST_HEAD:
        return f"it takes head sizes up to {_LARGEST_HEAD}"
    queries = min(call.q.shape[-3], call.max_seqlen_q or _MOST_ROWS)
    if (
        call.batch * max(queries, 0 if call.k_new is None else call.k_new.shape[-3]) * call.q.shape[-2]
        > _MOST_ROWS
    ):
        return "the batch is too large"
    if any(
        x is not None and x.shape[-1] * x.stride(-1) >= 1 << 31
        for x in (call.q, call.k, call.v, call.k_new, call.v_new)
    ):
        return "it counts the elements of one head in 32 bits"
    if in_transform() or needing_gradients(call):
        return "gradients are needed"
    if any(isinstance(value, Tensor) and type(value) not in _PLAIN for value in call):
        return "it takes only plain tensors"
    return None


def _selfcheck_fault(call: Call) -> str | None:
    subject = (call.q.device, call.q.dtype, (call.q.shape[-1], call.v.shape[-1]))
    if subject not in _faults:
        from offroad import probe

        if (faults := probe.kernel_faults(probe.TRITON, *subject)) is None:
            return "it has not been checked on this device, and cannot be while a graph is captured"
        fault = next(filter(None, faults.values()), None)
        _faults[subject] = fault and f"its self-check {fault}"
        if fault:
            probe.announce("Triton attention", *subject, f"{fault}; the portable back end takes its place")
    return _faults[subject]


def run(call: Call) -> tuple[Tensor, Tensor | None]:
    if call.q.is_cpu:  # where values can be read, bad ones raise
        validate.locate(call)
    return launch(call)


def _made_current(device: torch.device) -> AbstractContextManager[Any]:
    return nullcontext() if device.type == "cpu" else getattr(torch, device.type).device(device)


@cache
def _shared_memory(device: torch.device) -> int:
    if device.type == "cpu":
        return 1 << 17
    return int(
        import_module("triton.runtime").driver.active.utils.get_device_properties(device.index)[
            "max_shared_mem"
        ]
    )


@cache
def _planner() -> Any:
    return import_module("offroad.ops.attention.triton.launches").plan


def launch(call: Call) -> tuple[Tensor, Tensor | None]:
    device = call.q.device
    with _made_current(device):
        launches, out, lse = _planner()(call, _shared_memory(device), device.type == "cpu")
        for kernel, programs, arguments in launches:
            kernel[(programs,)](**arguments)
    return out, None if lse is None else lse.mT.contiguous()
