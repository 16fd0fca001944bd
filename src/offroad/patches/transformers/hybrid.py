"""Sends the conv, delta rule and scans of transformers' hybrid models to offroad, on any device."""

import functools
import sys
from collections.abc import Callable
from importlib import import_module
from typing import Any

from offroad.base import patching
from offroad.base.patching import Patch, applying

Function = Callable[..., Any]

# A modeling module's function: the kernel that it asks for, and that kernel's package.
_FUNCTIONS = {
    "causal_conv1d_fn": ("causal_conv1d_fn", "causal_conv1d"),
    "causal_conv1d_update": ("causal_conv1d_update", "causal_conv1d"),
    "torch_chunk_gated_delta_rule": ("chunk_gated_delta_rule", "fla"),
    "torch_recurrent_gated_delta_rule": ("fused_recurrent_gated_delta_rule", "fla"),
    "mamba_selective_scan": ("selective_scan_fn", "mamba_ssm"),
    "mamba_selective_state_update": ("selective_state_update", "mamba_ssm"),
    "mamba_inner_fn": ("mamba_inner_fn", "mamba_ssm"),
    "mamba2_chunk_scan": ("mamba_chunk_scan_combined", "mamba_ssm"),
    "mamba2_selective_state_update": ("selective_state_update", "mamba_ssm"),
    "mamba2_split_conv1d_scan_combined": ("mamba_split_conv1d_scan_combined", "mamba_ssm"),
}
_DECORATOR = "use_kernel_func_from_hub_with_fallback"
_REASON = "hybrid models use offroad's kernels on any device"
_MODELS, _SELECTIVE = "transformers.modeling_utils", "mamba_selective_scan"
_PACKED = "packed sequences would run together"


def _routed(kernel: str, package: str, original: Function, plain: Function | None = None) -> Function:
    from offroad.patches.transformers import hybrid_kernels

    return hybrid_kernels.routed(kernel, package, original, plain or original)


def _guards(name: str) -> list[Patch]:
    """For a modeling module with Mamba's selective scan: its models, which may drop the keywords, and its mixers."""
    from offroad.patches.transformers.hybrid_kernels import refusing_packed

    names = vars(sys.modules[name]) if name in sys.modules else {}
    return [
        Patch(name, f"{key}.forward", refusing_packed, _PACKED)
        for key, value in (names.items() if _SELECTIVE in names and _DECORATOR in names else ())
        if isinstance(value, type)
        and value.__module__ == name
        and "forward" in vars(value)
        and (hasattr(value, "post_init") or key.endswith("Mixer"))
    ]


def _guarding(original: Function) -> Function:
    """The decorator runs before a module's classes exist, so they are patched when a model is first built."""

    @functools.wraps(original)
    def post_init(model: Any, *args: Any, **kwargs: Any) -> Any:
        for name in {base.__module__ for base in type(model).__mro__}:
            for row in _guards(name):
                patching.apply(row)
        return original(model, *args, **kwargs)

    return post_init


def _routing(original: Function) -> Function:
    @functools.wraps(original)
    def use_kernel(func_name: str, package: str, *args: Any, **kwargs: Any) -> Function:
        decorate = original(func_name, package, *args, **kwargs)
        if (func_name, package) not in _FUNCTIONS.values():
            return decorate

        def decorator(torch_function: Function) -> Function:
            if torch_function.__name__ not in _FUNCTIONS:  # another's function, whose signature is unknown
                return decorate(torch_function)
            if torch_function.__name__ == _SELECTIVE and _MODELS in sys.modules:
                row = Patch(_MODELS, "PreTrainedModel.post_init", _guarding, _PACKED)
                patching.apply(row)
            # A Hub kernel that the user asks for still comes first.
            from_hub = import_module(original.__module__).use_kernel_forward_from_hub(func_name)
            routed: Any = _routed(func_name, package, decorate(torch_function), torch_function)
            routed.__signature__ = patching.signature_of(torch_function)  # which `kernelize` holds it to
            return from_hub(routed)

        return decorator

    return use_kernel


def rows(module: str) -> list[Patch]:
    found = [Patch(module, _DECORATOR, _routing, _REASON, ("func_name", "package"), optional=True)]
    # Models imported before a late install have already been through the decorator.
    for name, loaded in list(sys.modules.items()):
        if name.startswith("transformers.models.") and ".modeling_" in name and _DECORATOR in vars(loaded):
            for function, kernel in _FUNCTIONS.items():
                if function in vars(loaded):
                    found.append(Patch(name, function, functools.partial(_routed, *kernel), _REASON))
            found += _guards(name)
    return found


apply = applying(rows)
