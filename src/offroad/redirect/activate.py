"""Patches torch once it has loaded, unless CUDA itself is to be used."""

import functools
import os
import sys

from offroad.base import ledger, options, process
from offroad.redirect import (
    autocast,
    copies,
    custom_ops,
    distributed,
    factories,
    generators,
    graphs,
    loading,
    modules,
    narrowing,
    operators,
    queries,
    refusals,
    rng,
    sdpa,
    streams,
    swaps,
    target,
    tensors,
)

_GROUPS = (
    tensors,
    modules,
    copies,
    factories,
    generators,
    autocast,
    loading,
    queries,
    rng,
    refusals,
    streams,
    graphs,
    distributed,
    custom_ops,
    sdpa,
    operators,
)


def apply(name: str, late: bool) -> None:
    if "redirect" in ledger.entries:  # torch was reloaded
        return
    if options.device == "cuda" or (options.device == "auto" and target.is_available("cuda")):
        ledger.undo_within("redirect")  # the rewriter, which starts before torch
        return ledger.record("redirect", "skipped", "CUDA itself is used")
    target.reset(enable=True)
    ledger.record("redirect", "applied", f"requests for cuda are redirected (device {options.device})", _stop)
    for group in _GROUPS:
        swaps.enter(group.__name__.rpartition(".")[2], group.REASON, group.patch, late)
    target.on_claim.append(_separate_compile_cache)
    _refresh_dynamo()
    target.has_asked()


@functools.cache
def replaced() -> dict[tuple[int, str], str]:
    """Each attribute that the redirect replaces, as (id of its owner, name), with its group's name."""
    found: dict[tuple[int, str], str] = {}
    waiting = list(target.on_claim)
    for group in _GROUPS:
        rehearsal = swaps.Rehearsal()
        group.patch(rehearsal)
        rehearsal.undo()
        found |= {
            (id(owner), name): group.__name__.rpartition(".")[2] for owner, name, _ in rehearsal.targets
        }
    target.on_claim[:] = waiting
    return found


def _stop() -> None:
    if target.claimed:
        config = sys.modules["torch.compiler.config"]
        config.cache_key_tag = config.cache_key_tag.removesuffix(_tag())  # type: ignore[attr-defined]
    os.environ.pop(process.ASKED, None)
    target.reset(enable=False)
    narrowing.stop()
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
