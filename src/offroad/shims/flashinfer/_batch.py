"""What an attention call needs to know besides its tensors."""

from typing import NamedTuple

import torch
from torch import Tensor

from offroad.base.errors import InputError
from offroad.shims.flashinfer._tensors import check_choice


class Scoring(NamedTuple):
    """Upstream's options, under its names."""

    causal: bool
    pos_encoding_mode: str
    window_left: int
    logits_soft_cap: float | None
    sm_scale: float | None
    rope_scale: float | None
    rope_theta: float | None

    def check(self) -> None:
        check_choice("pos_encoding_mode", self.pos_encoding_mode, ("NONE", "ROPE_LLAMA", "ALIBI"))
        if not 0 <= (self.logits_soft_cap or 0) < torch.inf:
            raise InputError(f"logits_soft_cap must be finite, and 0 or more, not {self.logits_soft_cap}")
        if (
            self.logits_soft_cap and self.pos_encoding_mode == "ALIBI"
        ):  # upstream then scales the scores twice
            raise NotImplementedError("offroad does not support logits_soft_cap with ALIBI")


class Batch(NamedTuple):
    """Where each sequence's tokens lie. The tensors are on the device, and those of indices are int32."""

    qo_indptr: Tensor
    kv_indptr: Tensor  # in tokens; with pages, as though those were laid out in their listed order
    kv_lens: Tensor
    pages: Tensor | None = None
    # Bounds on one sequence. A CUDA graph has none, since it is replayed for later plans.
    most_queries: int | None = None
    most_keys: int | None = None
    mask: Tensor | None = None  # each sequence's (queries, keys) bits, the lowest of a byte first
    mask_indptr: Tensor | None = None  # in bytes


def alone(q: Tensor, k: Tensor, mask: Tensor | None = None) -> Batch:
    """One sequence."""
    edges = torch.arange(2, dtype=torch.int32, device=q.device)
    keys = edges * len(k)
    return Batch(edges * len(q), keys, keys[1:], None, len(q), len(k), mask, edges * 0)
