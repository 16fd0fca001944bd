"""Patches torch once it has loaded, unless CUDA itself is to be used."""

import functools
import sys
from collections.abc import Callable
from types import ModuleType

import torch

from offroad import _state
from offroad.hooks import ledger
from offroad.redirect import (
    autocast,
    custom_ops,
    distributed,
    factories,
    graphs,
    loading,
    queries,
    sdpa,
    streams,
    target,
    tensors,
)
from offroad.redirect.swaps import Rehearsal, Swaps
from offroad.redirect.triton import entries

_GROUPS = (tensors, factories, autocast, loading, queries, streams, graphs, distributed, custom_ops, sdpa)


def apply(module: ModuleType, late: bool) -> None:
    if module is torch:
        _patch_torch(late)
    elif target.enabled:
        _row(
            "device_map",
            "from_pretrained(device_map=...)",
            lambda s: loading.patch_device_map(s, module),
            late,
        )


def _patch_torch(late: bool) -> None:
    if "redirect" in ledger.entries:  # torch was reloaded
        return
    if _state.device == "cuda" or (_state.device == "auto" and target.is_available("cuda")):
        return ledger.record("redirect", "skipped", "CUDA itself is used")
    target.reset(enable=True)
    ledger.record("redirect", "applied", f"requests for cuda are redirected (device {_state.device})", _stop)
    for group in _GROUPS:
        _row(group.__name__.rpartition(".")[2], group.REASON, group.patch, late)
    target.on_claim.append(_separate_compile_cache)
    _refresh_dynamo()
    patch_triton(late)


def patch_triton(late: bool) -> None:
    is_loaded = hasattr(sys.modules.get("triton"), "JITFunction")  # not a placeholder, such as vLLM's
    if target.enabled and is_loaded and "redirect.triton" not in ledger.entries:
        _row("triton", entries.REASON, entries.patch, late)


@functools.cache
def replaced() -> dict[tuple[int, str], str]:
    """Each attribute that the redirect replaces, as (id of its owner, name), with its group's name."""
    found: dict[tuple[int, str], str] = {}
    waiting = list(target.on_claim)
    for group in _GROUPS:
        rehearsal = Rehearsal()
        group.patch(rehearsal)
        rehearsal.undo()
        found |= {
            (id(owner), name): group.__name__.rpartition(".")[2] for owner, name, _ in rehearsal.targets
        }
    target.on_claim[:] = waiting
    return found


def _row(name: str, reason: str, patch: Callable[[Swaps], None], late: bool) -> None:
    swaps = Swaps()
    try:
        patch(swaps)
    except AttributeError as error:  # a torch that has moved something must still import
        swaps.undo()
        return ledger.record(f"redirect.{name}", "drifted", str(error))
    if late:
        swaps.rebind()
    ledger.record(f"redirect.{name}", "applied", reason, swaps.undo)


def _stop() -> None:
    if target.claimed:
        config = sys.modules["torch.compiler.config"]
        config.cache_key_tag = config.cache_key_tag.removesuffix(_tag())  # type: ignore[attr-defined]
    target.reset(enable=False)
    _refresh_dynamo()


def _tag() -> str:
    return f" offroad:{target.kind()}"


def _separate_compile_cache() -> None:
    """A graph that names CUDA now compiles to other code, which a run without offroad must not find."""
    from torch.compiler import config

    config.cache_key_tag += _tag()


def _refresh_dynamo() -> None:
    """Dynamo looks torch's functions up by name once, and then knows them by identity."""
    if rules := sys.modules.get("torch._dynamo.trace_rules"):
        rules.get_torch_obj_rule_map.cache_clear()
        rules.TorchInGraphFunctionVariable._get_handlers.cache_clear()
