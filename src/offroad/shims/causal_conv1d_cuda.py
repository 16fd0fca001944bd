"""causal-conv1d's compiled module. Its arguments go by position, and their number tells the version."""

from typing import Any

from torch import Tensor

from offroad.shims.causal_conv1d import causal_conv1d_interface as interface

__all__ = ["causal_conv1d_bwd", "causal_conv1d_fwd", "causal_conv1d_update"]
KERNELS = ["causal_conv1d_fwd", "causal_conv1d_update"]

_FORWARD_FORMS = {
    1: ("silu",),
    2: ("seq_idx", "silu"),
    4: ("seq_idx", "initial_states", "final_states_out", "silu"),
    5: ("seq_idx", "initial_states", "out", "final_states_out", "silu"),
}
_UPDATE_FORMS = {
    1: ("silu",),
    2: ("silu", "cache_seqlens"),
    3: ("silu", "cache_seqlens", "conv_state_indices"),
    4: ("out", "silu", "cache_seqlens", "conv_state_indices"),
}


def _named(forms: dict[int, tuple[str, ...]], rest: tuple[Any, ...]) -> dict[str, Any]:
    if len(rest) not in forms:
        raise TypeError(f"no version of causal_conv1d_cuda takes {len(rest)} arguments after the bias")
    options = dict(zip(forms[len(rest)], rest, strict=True))
    options["activation"] = "silu" if options.pop("silu") else None
    return options


def causal_conv1d_fwd(x: Tensor, weight: Tensor, bias: Tensor | None, *rest: Any) -> Tensor:
    options = _named(_FORWARD_FORMS, rest)
    out, keeps_state = options.pop("out", None), options.get("final_states_out") is not None
    result = interface.causal_conv1d_fn(x, weight, bias, return_final_states=keeps_state, **options)
    result = result[0] if keeps_state else result
    return result if out is None else out.copy_(result)


def causal_conv1d_update(
    x: Tensor, conv_state: Tensor, weight: Tensor, bias: Tensor | None, *rest: Any
) -> Tensor:
    options = _named(_UPDATE_FORMS, rest)
    out = options.pop("out", None)
    result = interface.causal_conv1d_update(x, conv_state, weight, bias, **options)
    return result if out is None else out.copy_(result)


def causal_conv1d_bwd(*arguments: Any) -> Any:
    raise NotImplementedError("offroad has no causal_conv1d_bwd; causal_conv1d_fn gives gradients")
