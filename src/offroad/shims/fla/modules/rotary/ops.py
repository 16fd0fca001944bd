"""fla's rotary embedding. A packed batch has a batch axis of 1."""

from typing import Any

import torch
from torch import Tensor

from offroad.base.errors import InputError
from offroad.shims._sequences import Sequences
from offroad.shims.flash_attn.layers import rotary as flash

__all__ = ["RotaryEmbedding", "rotary_embedding", "rotary_embedding_ref", "rotate_half"]
KERNELS = ["rotary_embedding"]

rotate_half = flash.rotate_half


def rotary_embedding_ref(x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool = False) -> Tensor:
    """In plain torch, by a table that has one row for each token."""
    cos, sin = (torch.stack([t, t], -1 if interleaved else -2).flatten(-2)[..., None, :] for t in (cos, sin))
    turning, still = x.tensor_split([cos.shape[-1]], -1)
    return torch.cat([turning * cos + rotate_half(turning, interleaved) * sin, still], -1)


def _clear_padding(y: Tensor, offsets: Tensor, cu_seqlens: Tensor | None, width: int) -> Tensor:
    """Upstream leaves zeros in the turning dims before position 0, so that such keys add nothing to a state."""
    if cu_seqlens is None:
        position = offsets[:, None] + torch.arange(y.shape[1], device=y.device)
    else:
        sequences = Sequences(y, cu_seqlens)
        position = sequences.for_each_token(offsets) + sequences.before
    turns = torch.arange(y.shape[3], device=y.device) < width
    return y.masked_fill((position < 0)[..., None, None] & turns, 0)


def rotary_embedding(
    x: Tensor,
    cos: Tensor,
    sin: Tensor,
    interleaved: bool = False,
    inplace: bool = False,
    seqlen_offsets: Tensor | int = 0,
    cu_seqlens: Tensor | None = None,
    chunk_indices: Tensor | None = None,
    max_seqlen: int | None = None,
) -> Tensor:
    """`chunk_indices`, and the `max_seqlen` of older releases, plan a launch."""
    if cu_seqlens is not None and (x.dim() != 4 or len(x) != 1):
        raise InputError(f"with cu_seqlens, x must have shape (1, tokens, heads, dim), not {tuple(x.shape)}")
    offsets = seqlen_offsets
    if not isinstance(offsets, Tensor) and offsets < 0:
        offsets = torch.full([len(x if cu_seqlens is None else cu_seqlens[1:])], offsets, device=x.device)
    if cu_seqlens is None:
        y = flash.apply_rotary_emb(x, cos, sin, interleaved, inplace, offsets)
    else:
        longest = min(x.shape[1], len(cos))
        y = flash.apply_rotary_emb(x[0], cos, sin, interleaved, inplace, offsets, cu_seqlens, longest)[None]
    if inplace or not isinstance(offsets, Tensor):
        return y
    return _clear_padding(y, offsets, cu_seqlens, 2 * cos.shape[1])


class RotaryEmbedding(flash.RotaryEmbedding):
    def __init__(
        self,
        dim: int,
        base: float = 10000.0,
        scale_base: float | None = None,
        interleaved: bool = False,
        pos_idx_in_fp32: bool = True,
        device: Any = None,
    ) -> None:
        super().__init__(dim, base, interleaved, scale_base, device, pos_idx_in_fp32=pos_idx_in_fp32)

    def reset_parameters(self) -> None:
        """transformers builds a model without values, and then calls this."""
        device = self.inv_freq.device
        self.inv_freq.copy_(self._compute_inv_freq(device))
        if self.scale is not None:
            self.scale.copy_(self._compute_scale(device))

    def forward(  # type: ignore[override]
        self,
        q: Tensor,
        k: Tensor,
        seqlen_offset: Tensor | int = 0,
        cu_seqlens: Tensor | None = None,
        max_seqlen: int | None = None,
        chunk_indices: Tensor | None = None,
    ) -> tuple[Tensor, Tensor]:
        for_q, for_k = self._tables(q, k, seqlen_offset, max_seqlen)
        options = self.interleaved, False, seqlen_offset, cu_seqlens
        q, k = (rotary_embedding(x, cos, sin, *options) for x, (cos, sin) in ((q, for_q), (k, for_k)))
        return q, k
