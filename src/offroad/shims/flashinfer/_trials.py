"""How the real package's kernels are tried. Each trial builds one module, so each module has one."""

import torch

from offroad.ops._selfcheck import Draws
from offroad.shims._recipes import HEADS, TOKENS, Arguments, Recipe, norm
from offroad.shims._trials import Trials


def _attention(*queries: int, **options: bool) -> Recipe:
    def recipe(draw: Draws, dtype: torch.dtype, size: int) -> Arguments:
        shapes = [queries, [TOKENS], [TOKENS]]
        return [draw.normal(*rows, HEADS, size, dtype=dtype) for rows in shapes], dict(options)

    return recipe


def _rotary(draw: Draws, dtype: torch.dtype, _: int) -> Arguments:
    q, k = (draw.normal(TOKENS, HEADS, 64, dtype=dtype) for _ in range(2))
    return [q, k, draw.indices(list(range(TOKENS)))], {}


def _states(draw: Draws, dtype: torch.dtype, _: int) -> Arguments:
    return [
        draw.normal(TOKENS, 3, HEADS, 64, dtype=dtype),
        draw.normal(TOKENS, 3, HEADS, dtype=torch.float32),
    ], {}


TRIALS = Trials(
    {
        "flashinfer.activation": {"silu_and_mul": norm(1, 0)},
        "flashinfer.cascade": {"merge_states": _states},
        "flashinfer.decode": {"single_decode_with_kv_cache": _attention()},
        "flashinfer.norm": {"rmsnorm": norm(1, 1)},
        "flashinfer.prefill": {"single_prefill_with_kv_cache": _attention(TOKENS, causal=True)},
        "flashinfer.rope": {"apply_rope_pos_ids": _rotary},
        "flashinfer.sampling": {"softmax": norm(1, 0)},
    },
    with_heads="single_",
    kin={
        "_and_mul": "silu_and_mul",
        "merge_state": "merge_states",
        "sampling|renorm|mask_logits": "softmax",
        "norm": "rmsnorm",
        "single_prefill": "single_prefill_with_kv_cache",
        "rope": "apply_rope_pos_ids",
    },
)
