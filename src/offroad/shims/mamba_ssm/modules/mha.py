"""The attention layer of a hybrid Mamba model."""

from typing import Any

import torch
from torch import Tensor, nn

from offroad.ops._checks import InputError
from offroad.ops.attention import attention
from offroad.shims._common import refuse
from offroad.shims.flash_attn.layers.rotary import RotaryEmbedding

__all__ = ["MHA"]


class MHA(nn.Module):
    def __init__(
        self,
        embed_dim: int,
        num_heads: int,
        num_heads_kv: int | None = None,
        head_dim: int | None = None,
        mlp_dim: int = 0,
        qkv_proj_bias: bool = True,
        out_proj_bias: bool = True,
        softmax_scale: float | None = None,
        causal: bool = False,
        layer_idx: int | None = None,
        d_conv: int = 0,
        rotary_emb_dim: int = 0,
        rotary_emb_base: float = 10000.0,
        rotary_emb_interleaved: bool = False,
        device: Any = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        refuse(mlp_dim=mlp_dim > 0, d_conv=d_conv > 0)
        super().__init__()
        self.num_heads, self.num_heads_kv = num_heads, num_heads if num_heads_kv is None else num_heads_kv
        if head_dim is None and embed_dim % num_heads:
            raise InputError(f"num_heads = {num_heads} does not divide embed_dim = {embed_dim}")
        if num_heads % self.num_heads_kv:
            raise InputError(f"num_heads_kv = {num_heads_kv} does not divide num_heads = {num_heads}")
        self.embed_dim, self.head_dim = embed_dim, embed_dim // num_heads if head_dim is None else head_dim
        self.softmax_scale, self.causal, self.layer_idx = softmax_scale, causal, layer_idx
        self.mlp_dim, self.d_conv, self.rotary_emb_dim = mlp_dim, d_conv, rotary_emb_dim
        if rotary_emb_dim > 0:
            self.rotary_emb = RotaryEmbedding(
                rotary_emb_dim, rotary_emb_base, rotary_emb_interleaved, device=device
            )
        width = (num_heads + 2 * self.num_heads_kv) * self.head_dim
        self.in_proj = nn.Linear(embed_dim, width, qkv_proj_bias, device, dtype)
        self.out_proj = nn.Linear(num_heads * self.head_dim, embed_dim, out_proj_bias, device, dtype)

    def allocate_inference_cache(
        self, batch_size: int, max_seqlen: int, dtype: torch.dtype | None = None
    ) -> tuple[Tensor, None]:
        shape = (batch_size, max_seqlen, 2, self.num_heads_kv, self.head_dim)
        return self.out_proj.weight.new_zeros(shape, dtype=dtype), None

    def forward(self, x: Tensor, inference_params: Any = None) -> Tensor:
        heads = self.in_proj(x).unflatten(-1, (-1, self.head_dim))
        q, kv = heads[:, :, : self.num_heads], heads[:, :, self.num_heads :].unflatten(2, (2, -1))
        if inference_params is None:
            q, kv = self._rotate(q, kv, 0, None)
            out, _ = attention(q, *kv.unbind(2), scale=self.softmax_scale, causal=self.causal)
        else:
            out = self._decode(q, kv, inference_params)
        return self.out_proj(out.flatten(2))

    def _rotate(
        self, q: Tensor, kv: Tensor, offset: Tensor | int, longest: int | None
    ) -> tuple[Tensor, Tensor]:
        return self.rotary_emb(q, kv, offset, longest) if self.rotary_emb_dim > 0 else (q, kv)

    def _decode(self, q: Tensor, kv: Tensor, params: Any) -> Tensor:
        if self.layer_idx is None:
            raise InputError("a layer needs a layer_idx to be given inference_params")
        caches, rows = params.key_value_memory_dict, slice(first := params.batch_size_offset, first + len(q))
        if self.layer_idx not in caches:
            caches[self.layer_idx] = self.allocate_inference_cache(rows.stop, params.max_seqlen, q.dtype)
        offset = params.seqlen_offset
        if offset > 0 and params.lengths_per_sample is not None:
            offset = params.lengths_per_sample[rows].int()
        q, kv = self._rotate(q, kv, offset, params.max_seqlen)
        cache = caches[self.layer_idx][0][rows]
        k, v = kv.to(cache.dtype).unbind(2)
        return attention(
            q.to(cache.dtype), *cache.unbind(2), k_new=k, v_new=v, seqlens_k=offset, scale=self.softmax_scale,
            causal=self.causal, _names="seqlens_k=seqlen_offset",
        )[0].to(q.dtype)  # fmt: skip
