"""FlashAttention's token embeddings."""

from typing import Any

import torch
from torch import Tensor, nn

from offroad.shims._common import single_process_only

__all__ = [
    "BertEmbeddings",
    "ColumnParallelEmbedding",
    "GPT2Embeddings",
    "ParallelGPT2Embeddings",
    "VocabParallelEmbedding",
]

ColumnParallelEmbedding = single_process_only("ColumnParallelEmbedding")
ParallelGPT2Embeddings = single_process_only("ParallelGPT2Embeddings")
VocabParallelEmbedding = single_process_only("VocabParallelEmbedding")


def _add_positions(layer: Any, x: Tensor, position_ids: Tensor | None) -> Tensor:
    if layer.max_position_embeddings <= 0:
        return x
    in_order = torch.arange(x.shape[1], device=x.device)
    return x + layer.position_embeddings(in_order if position_ids is None else position_ids)


class GPT2Embeddings(nn.Module):
    def __init__(
        self,
        embed_dim: int,
        vocab_size: int,
        max_position_embeddings: int,
        padding_idx: int | None = None,
        word_embed_proj_dim: int | None = None,
        device: Any = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        place: dict[str, Any] = {"device": device, "dtype": dtype}
        self.max_position_embeddings = max_position_embeddings
        self.word_embeddings = nn.Embedding(
            vocab_size, word_embed_proj_dim or embed_dim, padding_idx, **place
        )
        self.project_in = (
            nn.Linear(word_embed_proj_dim, embed_dim, False, **place) if word_embed_proj_dim else None
        )
        if max_position_embeddings > 0:
            self.position_embeddings = nn.Embedding(max_position_embeddings, embed_dim, **place)

    def forward(self, input_ids: Tensor, position_ids: Tensor | None = None) -> Tensor:
        x = self.word_embeddings(input_ids)
        return _add_positions(self, x if self.project_in is None else self.project_in(x), position_ids)


class BertEmbeddings(nn.Module):
    def __init__(
        self,
        embed_dim: int,
        vocab_size: int,
        max_position_embeddings: int,
        type_vocab_size: int,
        padding_idx: int | None = None,
        device: Any = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        place: dict[str, Any] = {"device": device, "dtype": dtype}
        self.max_position_embeddings, self.type_vocab_size = max_position_embeddings, type_vocab_size
        self.word_embeddings = nn.Embedding(vocab_size, embed_dim, padding_idx, **place)
        if max_position_embeddings > 0:
            self.position_embeddings = nn.Embedding(max_position_embeddings, embed_dim, **place)
        if type_vocab_size > 0:
            self.token_type_embeddings = nn.Embedding(type_vocab_size, embed_dim, **place)

    def forward(
        self, input_ids: Tensor, position_ids: Tensor | None = None, token_type_ids: Tensor | None = None
    ) -> Tensor:
        x = _add_positions(self, self.word_embeddings(input_ids), position_ids)
        if self.type_vocab_size <= 0:
            return x
        return x + self.token_type_embeddings(
            input_ids.new_zeros(1) if token_type_ids is None else token_type_ids
        )
