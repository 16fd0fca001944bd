"""The transformer that the slow model, the fast model and the codec all use."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from offroad.ops.attention import attention
from offroad.ops.linear import linear
from offroad.ops.linear.packed import Int4
from offroad.ops.linear.rounding import Quantized
from offroad.ops.norm import norm
from offroad.speech.fish.config import Stack

# From a tensor's name within the transformer to the tensor, ready for use. Weights are placed as they
# load, so modules hold them as plain attributes.
Source = Callable[[str], Any]


def rope_table(positions: Tensor, head_dim: int, base: float) -> tuple[Tensor, Tensor]:
    """cos and sin, rounded to bf16 as in training. They are made on the CPU, so that all devices round alike."""
    frequencies = 1.0 / base ** (torch.arange(0, head_dim, 2, device="cpu").float() / head_dim)
    angles = torch.outer(positions.float(), frequencies)
    turns = torch.polar(torch.ones_like(angles), angles)
    return turns.real.bfloat16(), turns.imag.bfloat16()


class Block(nn.Module):
    def __init__(self, sizes: Stack, source: Source, prefix: str, steady: bool) -> None:
        super().__init__()
        self.sizes, self.steady = sizes, steady
        self.attention_norm: Tensor = source(f"{prefix}.attention_norm.weight")
        self.ffn_norm: Tensor = source(f"{prefix}.ffn_norm.weight")
        self.qkv, self.output = (source(f"{prefix}.attention.{name}.weight") for name in ("wqkv", "wo"))
        self.gate, self.up, self.down = (
            source(f"{prefix}.feed_forward.{name}.weight") for name in ("w1", "w3", "w2")
        )
        self.head_norms = (
            [source(f"{prefix}.attention.{name}_norm.weight") for name in "qk"] if sizes.qk_norm else []
        )

    def matrices(self) -> list[Tensor | Quantized | Int4]:
        return [self.qkv, self.output, self.gate, self.up, self.down]

    def forward(
        self,
        x: Tensor,
        stream: Tensor | None,
        axes: Sequence[int],
        keys: Tensor,
        values: Tensor,
        where: dict[str, Any],
    ) -> tuple[Tensor, Tensor | None]:
        """The block's input and output are each `x + stream`: the norms do the adding, and keep the sum in fp32."""
        sizes, steady = self.sizes, self.steady
        x, stream = norm(
            x, self.attention_norm, eps=sizes.eps, residual=stream, dtype=keys.dtype, sum_dtype=torch.float32
        )
        heads = linear(x, self.qkv, steady=steady).view(*axes, -1, sizes.head_dim)
        q, k, v = heads.split_with_sizes([sizes.heads, sizes.kv_heads, sizes.kv_heads], -2)
        if self.head_norms:
            q, k = (
                norm(q, self.head_norms[0], eps=sizes.eps)[0],
                norm(k, self.head_norms[1], eps=sizes.eps)[0],
            )
        attended, _ = attention(q, keys, values, k_new=k, v_new=v, causal=True, **where)
        x = linear(attended.view(x.shape[0], -1), self.output, steady=steady)
        x, stream = norm(x, self.ffn_norm, eps=sizes.eps, residual=stream, sum_dtype=torch.float32)
        up, gate = linear(x, self.up, steady=steady), linear(x, self.gate, steady=steady)
        return linear(up, self.down, gate=gate, steady=steady), stream


class Transformer(nn.Module):
    def __init__(self, sizes: Stack, source: Source, steady: bool = True) -> None:
        """With `steady`, a sequence gives the same bits in any batch, and so the same draws."""
        super().__init__()
        self.sizes = sizes
        self.blocks = nn.ModuleList(Block(sizes, source, f"layers.{i}", steady) for i in range(sizes.layers))
        self.norm: Tensor = source("norm.weight")

    def forward(self, x: Tensor, caches: Sequence[tuple[Tensor, Tensor]], **where: Any) -> Tensor:
        """The normed output for x (..., tokens, dim), in the caches' dtype. `where` tells attention about the tokens."""
        axes, x, stream = x.shape[:-1], x.flatten(0, -2), None
        for block, (keys, values) in zip(self.blocks, caches, strict=True):
            x, stream = block(x, stream, axes, keys, values, where)
        return norm(x, self.norm, eps=self.sizes.eps, residual=stream)[0].view(*axes, -1)

    def new_caches(self, rows: int, slots: int, dtype: torch.dtype) -> list[tuple[Tensor, Tensor]]:
        shape = (rows, slots, self.sizes.kv_heads, self.sizes.head_dim)
        return [
            (self.norm.new_empty(shape, dtype=dtype), self.norm.new_empty(shape, dtype=dtype))
            for _ in self.blocks
        ]
