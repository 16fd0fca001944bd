"""Gives vLLM offroad's conv, delta rule and norm functions where its own cannot run."""

import functools
import inspect
import os
import sys
from collections.abc import Callable
from importlib import import_module
from typing import Any

from offroad import shims
from offroad.base import options
from offroad.base.errors import Drift, Skip
from offroad.base.patching import Patch, applying
from offroad.catalog import installed
from offroad.catalog.patched import VLLM_CONV, VLLM_FLA_KERNELS

Function = Callable[..., Any]

# These are in every version that has their module.
_REQUIRED = (
    "causal_conv1d_fn",
    "causal_conv1d_update",
    "chunk_gated_delta_rule",
    "fused_recurrent_gated_delta_rule",
)


def has_triton() -> bool:
    return bool(getattr(import_module("vllm.triton_utils"), "HAS_TRITON", False))


def _ascend_patches_triton() -> bool:
    spec = installed.real_spec("vllm_ascend")
    folders = (spec and spec.submodule_search_locations) or ()
    return any(
        os.path.exists(os.path.join(folder, "patch", "worker", "patch_triton.py")) for folder in folders
    )


def _leave_if_working(module: str, name: str, original: Any) -> None:
    if options.backend is not None or not has_triton():
        return
    # vllm-ascend's layers call these as they are, or with another Triton kernel beneath.
    keeps_function = name in ("fused_recurrent_gated_delta_rule", "l2norm_fwd") or (
        name in ("layernorm_fn", "rmsnorm_fn") and hasattr(sys.modules[module], "LayerNormFn")
    )
    if getattr(original, "__module__", "").startswith("vllm_ascend") or (
        keeps_function and _ascend_patches_triton()
    ):
        raise Skip("vllm-ascend's own kernel runs here")
    if import_module("vllm.platforms").current_platform.device_type != "npu":
        raise Skip("its own kernel runs here")


def _replacement(module: str, name: str, original: Any) -> Any:
    _leave_if_working(module, name, original)
    ours = shims.resolve(f"{module}.{name}")
    # Callers are written for the module's own function, not for a port that has been bound in its place.
    if inspect.isclass(original) or getattr(original, "__module__", module) != module:
        return ours
    parameters = inspect.signature(original).parameters.values()
    theirs = [p.name for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
    known = inspect.signature(ours).parameters
    if unknown := [parameter for parameter in theirs if parameter not in known]:
        raise Drift(f"this version has a parameter that offroad does not know, {unknown[0]}")
    if theirs == list(known)[: len(theirs)]:
        return ours

    from offroad.shims.vllm import _versions

    if module == VLLM_CONV and ("null_block_id" in theirs) != _versions.HAS_NULL_BLOCK:
        raise Drift("its rule for slot 0 is not the one that its version number has")
    return _versions.reordered(ours, theirs[0], " ".join(theirs[1:]))


def _kernel(module: str, name: str) -> Patch:
    replace = functools.partial(_replacement, module, name)
    return Patch(module, name, replace, "its own kernel cannot run here", optional=name not in _REQUIRED)


def next_power_of_2(n: int) -> int:
    return 1 if n < 1 else 1 << (n - 1).bit_length()


def cdiv(a: Any, b: Any) -> Any:
    return -(a // -b)


def _for_placeholder(ours: Function, original: Function | None) -> Function:
    if original is not None:
        raise Skip("this version has it")
    return ours


def _with_our_variables(original: Function) -> Function:
    @functools.wraps(original)
    def variables(*args: Any, **kwargs: Any) -> set[str]:
        return {*original(*args, **kwargs), *options.VARIABLES}

    return variables


def rows(module: str) -> list[Patch]:
    if module == "vllm.triton_utils":
        return [
            Patch(
                module,
                f"triton.{ours.__name__}",
                functools.partial(_for_placeholder, ours),
                "Triton's placeholder lacks it",
                adds=True,
            )
            for ours in (next_power_of_2, cdiv)
        ]
    if module == "vllm.ray.ray_env":
        return [
            Patch(
                module, "get_env_vars_to_copy", _with_our_variables, "workers on other nodes follow this one"
            )
        ]
    if module == VLLM_CONV:
        return [_kernel(module, name) for name in ("causal_conv1d_fn", "causal_conv1d_update")]
    if module.startswith("vllm_ascend"):
        return [_kernel(module, "LayerNormFn")]
    return [_kernel(module, name) for name in VLLM_FLA_KERNELS[module.rpartition(".")[2]]]


apply = applying(rows)
