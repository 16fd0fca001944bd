"""mamba-ssm's decoding loop."""

import math

from torch import Tensor

from offroad.shims._generation import (
    GenerationMixin,
    InferenceParams,
    decode,
    modify_logit_for_repetition_penalty,
    modify_logits_for_top_k_filtering,
    modify_logits_for_top_p_filtering,
    sample,
)

__all__ = [
    "GenerationMixin",
    "InferenceParams",
    "decode",
    "modify_logit_for_repetition_penalty",
    "modify_logits_for_min_p_filtering",
    "modify_logits_for_top_k_filtering",
    "modify_logits_for_top_p_filtering",
    "sample",
]


def modify_logits_for_min_p_filtering(logits: Tensor, min_p: float) -> None:
    """As upstream's does, it compares the logits themselves with `min_p`."""
    if 0 < min_p < 1:
        logits.masked_fill_(logits < min_p, -math.inf)
