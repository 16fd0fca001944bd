"""A small valid call of each vendor kernel. One that went out of bounds could spoil the device for the rest."""

from collections.abc import Callable
from typing import Any

import torch

from offroad.ops._selfcheck import Draws

# Leading arguments go by position, since versions and ports name them differently.
Arguments = tuple[list[Any], dict[str, Any]]
Recipe = Callable[[Draws, torch.dtype, int], Arguments]

_BATCH, _TOKENS, _HEADS, _CHANNELS = (
    2,
    150,
    2,
    64,
)  # more tokens than one tile, and not a whole number of them
_EDGES = [0, 19, _TOKENS]


def _attention(*parts: int, packed: bool = False, **options: Any) -> Recipe:
    """`parts` says how many of q, k and v each argument holds."""

    def recipe(draw: Draws, dtype: torch.dtype, size: int) -> Arguments:
        rows = [_TOKENS] if packed else [_BATCH, _TOKENS]
        tensors = [draw.normal(*rows, *[count][: count - 1], _HEADS, size, dtype=dtype) for count in parts]
        sides = min(len(parts), 2) if packed else 0
        return [*tensors, *[draw.indices(_EDGES)] * sides, *[_TOKENS - _EDGES[1]] * sides], options

    return recipe


def _cached(draw: Draws, dtype: torch.dtype, size: int) -> Arguments:
    q, k, v = (draw.normal(_BATCH, 1, _HEADS, size, dtype=dtype) for _ in range(3))
    caches = [draw.normal(_BATCH, 256, _HEADS, size, dtype=dtype) for _ in range(2)]
    return [q, *caches], {"k": k, "v": v, "cache_seqlens": draw.indices([10, _TOKENS]), "causal": True}


def _heads_first(draw: Draws, dtype: torch.dtype, size: int) -> Arguments:
    return [draw.normal(_BATCH, _HEADS, _TOKENS, size, dtype=dtype) for _ in range(3)], {}


def _rotary(draw: Draws, dtype: torch.dtype, _: int) -> Arguments:
    angles = draw.normal(_TOKENS, _CHANNELS // 2)
    x = draw.normal(_BATCH, _TOKENS, _HEADS, _CHANNELS, dtype=dtype)
    return [x, angles.cos().to(dtype), angles.sin().to(dtype)], {}


def _norm(inputs: int, weights: int) -> Recipe:
    def recipe(draw: Draws, dtype: torch.dtype, _: int) -> Arguments:
        shapes = [[_TOKENS, _CHANNELS]] * inputs + [[_CHANNELS]] * weights
        return [draw.normal(*shape, dtype=dtype) for shape in shapes], {}

    return recipe


def _conv(*shapes: list[int]) -> Recipe:
    def recipe(draw: Draws, dtype: torch.dtype, _: int) -> Arguments:
        tensors = [draw.normal(*shape, dtype=dtype) for shape in (*shapes, [_CHANNELS, 4], [_CHANNELS])]
        return tensors, {"activation": "silu"}

    return recipe


def _delta_rule(draw: Draws, dtype: torch.dtype, size: int) -> Arguments:
    axes = (_BATCH, _TOKENS, _HEADS)
    q, k, v = (draw.normal(*axes, size, dtype=dtype, scale=size**-0.5) for _ in range(3))
    return [q, k, v], {
        "g": -draw.normal(*axes, scale=0.1).abs(),
        "beta": draw.normal(*axes, dtype=dtype).sigmoid(),
    }


def _steps(draw: Draws, dtype: torch.dtype, *shape: int) -> torch.Tensor:
    return draw.normal(*shape, dtype=dtype, scale=0.1).abs()


def _selective_scan(draw: Draws, dtype: torch.dtype, _: int) -> Arguments:
    axes = (_BATCH, _CHANNELS, _TOKENS)
    b, c = (draw.normal(_BATCH, 16, _TOKENS, dtype=dtype) for _ in range(2))
    return [
        draw.normal(*axes, dtype=dtype),
        _steps(draw, dtype, *axes),
        -draw.normal(_CHANNELS, 16).exp(),
        b,
        c,
    ], {}


def _chunk_scan(draw: Draws, dtype: torch.dtype, _: int) -> Arguments:
    axes = (_BATCH, _TOKENS, _HEADS)
    b, c = (draw.normal(_BATCH, _TOKENS, 1, 64, dtype=dtype) for _ in range(2))
    x = draw.normal(*axes, _CHANNELS, dtype=dtype)
    return [x, _steps(draw, dtype, *axes), -draw.normal(_HEADS).exp(), b, c, 64], {}


def _state_update(draw: Draws, dtype: torch.dtype, _: int) -> Arguments:
    axes = (_BATCH, _CHANNELS)
    state, x = draw.normal(*axes, 16, dtype=dtype), draw.normal(*axes, dtype=dtype)
    b, c = (draw.normal(_BATCH, 16, dtype=dtype) for _ in range(2))
    options = {"D": draw.normal(_CHANNELS), "dt_bias": _steps(draw, torch.float32, _CHANNELS)}
    return [state, x, _steps(draw, dtype, *axes), -draw.normal(_CHANNELS, 16).exp(), b, c], options


_FLASH: dict[str, Recipe] = {
    "flash_attn_func": _attention(1, 1, 1, causal=True),
    "flash_attn_varlen_func": _attention(1, 1, 1, packed=True, causal=True),
    "flash_attn_with_kvcache": _cached,
    "flash_attn_qkvpacked_func": _attention(3, causal=True),
    "flash_attn_kvpacked_func": _attention(1, 2, causal=True),
    "flash_attn_varlen_qkvpacked_func": _attention(3, packed=True, causal=True),
    "flash_attn_varlen_kvpacked_func": _attention(1, 2, packed=True, causal=True),
}
_CONV = {
    "causal_conv1d_fn": _conv([_BATCH, _CHANNELS, _TOKENS]),
    "causal_conv1d_update": _conv([_BATCH, _CHANNELS], [_BATCH, _CHANNELS, 4]),
}
_ADD_NORM = {"layer_norm_fn": _norm(1, 2), "rms_norm_fn": _norm(1, 2)}
_GATED_NORM = {"layernorm_fn": _norm(1, 2), "rmsnorm_fn": _norm(1, 2)}

# By module and function. Where a package has a function twice, the first speaks for both.
RECIPES: dict[str, dict[str, Recipe]] = {
    "flash_attn": _FLASH,
    "flash_attn.flash_attn_interface": _FLASH,
    "flash_attn.ops.triton.rotary": {"apply_rotary": _rotary},
    "flash_attn.ops.triton.layer_norm": _ADD_NORM,
    "flash_attn_interface": _FLASH,
    "flash_attn_3.flash_attn_interface": _FLASH,
    "sgl_kernel.flash_attn": _FLASH,
    "xformers.ops": {"memory_efficient_attention": _attention(1, 1, 1)},
    "sageattention": {"sageattn": _heads_first},
    "causal_conv1d": _CONV,
    "causal_conv1d.causal_conv1d_interface": _CONV,
    "fla.ops.gated_delta_rule": dict.fromkeys(
        ("chunk_gated_delta_rule", "fused_recurrent_gated_delta_rule"), _delta_rule
    ),
    "fla.modules.norm.fused_norm_gate": {"rms_norm_gated": _norm(2, 2)},
    "fla.modules.fused_norm_gate": {"rms_norm_gated": _norm(2, 2)},
    "mamba_ssm.ops.selective_scan_interface": {"selective_scan_fn": _selective_scan},
    "mamba_ssm.ops.triton.ssd_combined": {"mamba_chunk_scan_combined": _chunk_scan},
    "mamba_ssm.ops.triton.selective_state_update": {"selective_state_update": _state_update},
    "mamba_ssm.ops.triton.layer_norm": _ADD_NORM,
    "mamba_ssm.ops.triton.layernorm_gated": _GATED_NORM,
}
