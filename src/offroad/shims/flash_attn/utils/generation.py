"""FlashAttention's decoding loop. Unlike mamba_ssm's, it has no `min_p` among its positional arguments."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from offroad.shims import _generation
from offroad.shims._common import refuse
from offroad.shims._generation import (
    Generated,
    InferenceParams,
    modify_logits_for_top_k_filtering,
    modify_logits_for_top_p_filtering,
)

__all__ = [
    "GenerationMixin",
    "InferenceParams",
    "allocate_inference_cache",
    "decode",
    "modify_logits_for_top_k_filtering",
    "modify_logits_for_top_p_filtering",
    "sample",
]


def sample(logits: Tensor, top_k: int = 1, top_p: float = 0.0, temperature: float = 1.0) -> Tensor:
    return _generation.sample(logits, top_k, top_p, temperature=temperature)


def decode(
    input_ids: Tensor,
    model: Any,
    max_length: int,
    top_k: int = 1,
    top_p: float = 0.0,
    temperature: float = 1.0,
    eos_token_id: int | None = None,
    teacher_outputs: Tensor | None = None,
    vocab_size: int | None = None,
    tensor_parallel: int = 1,
    cg: bool = False,
    enable_timing: bool = False,
) -> Generated:
    refuse(tensor_parallel=tensor_parallel > 1)
    return _generation.decode(
        input_ids, model, max_length, top_k, top_p, temperature=temperature, eos_token_id=eos_token_id,
        teacher_outputs=teacher_outputs, vocab_size=vocab_size, cg=cg, enable_timing=enable_timing,
        output_scores=True,
    )  # fmt: skip


class GenerationMixin:
    allocate_inference_cache = _generation.GenerationMixin.allocate_inference_cache

    def generate(
        self,
        input_ids: Tensor,
        max_length: int,
        top_k: int = 1,
        top_p: float = 0.0,
        temperature: float = 1.0,
        return_dict_in_generate: bool = False,
        output_scores: bool = False,
        **kwargs: Any,
    ) -> Any:
        output = decode(input_ids, self, max_length, top_k, top_p, temperature, **kwargs)
        if not output_scores:
            output.scores = None
        return output if return_dict_in_generate else output.sequences


def allocate_inference_cache(
    max_batch_size: int,
    max_seqlen: int,
    nheads: int,
    headdim: int,
    layers: int | Iterable[int],
    device: Any,
    dtype: torch.dtype = torch.float16,
) -> dict[int, Tensor]:
    return {
        layer: torch.zeros(max_batch_size, max_seqlen, 2, nheads, headdim, device=device, dtype=dtype)
        for layer in (range(layers) if isinstance(layers, int) else layers)
    }
