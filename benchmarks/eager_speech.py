"""S2-Pro's two transformers in plain eager bf16 torch, doing a frame's work as its authors' code does."""

import torch
from torch.nn import functional as F

from offroad.speech.fish.config import FAST, SLOW
from offroad.speech.fish.transformer import rope_table


class Stack:
    def __init__(self, weights, prefix, sizes, positions):
        self.weight, self.sizes = lambda name: weights[f"{prefix}.{name}.weight"], sizes
        self.turns = torch.complex(
            *(x.float() for x in rope_table(torch.arange(positions), sizes.head_dim, sizes.rope_base))
        )
        self.caches = torch.zeros(
            sizes.layers, 2, 1, sizes.kv_heads, positions, sizes.head_dim, dtype=torch.bfloat16
        )

    def norm(self, x, name):
        return F.rms_norm(x, x.shape[-1:], self.weight(name), self.sizes.eps)

    def rotate(self, x, span):
        return (
            torch.view_as_real(torch.view_as_complex(x.float().unflatten(-1, (-1, 2))) * self.turns[span])
            .flatten(-2)
            .bfloat16()
        )

    def __call__(self, x, start):
        sizes, span = self.sizes, slice(start, start + len(x))
        for i, (keys, values) in enumerate(self.caches):
            qkv = F.linear(
                self.norm(x, f"layers.{i}.attention_norm"), self.weight(f"layers.{i}.attention.wqkv")
            )
            heads = qkv.view(1, len(x), -1, sizes.head_dim).transpose(1, 2)
            q, k, values[:, :, span] = heads.split([sizes.heads, sizes.kv_heads, sizes.kv_heads], 1)
            if sizes.qk_norm:
                q, k = (
                    self.norm(q, f"layers.{i}.attention.q_norm"),
                    self.norm(k, f"layers.{i}.attention.k_norm"),
                )
            keys[:, :, span] = self.rotate(k, span)
            held = keys[:, :, : span.stop], values[:, :, : span.stop]
            out = F.scaled_dot_product_attention(
                self.rotate(q, span), *held, is_causal=len(x) > 1, enable_gqa=True
            )
            x = x + F.linear(out.transpose(1, 2).flatten(2)[0], self.weight(f"layers.{i}.attention.wo"))
            gate, up, down = (self.weight(f"layers.{i}.feed_forward.{name}") for name in ("w1", "w3", "w2"))
            u = self.norm(x, f"layers.{i}.ffn_norm")
            x = x + F.linear(F.silu(F.linear(u, gate)) * F.linear(u, up), down)
        return self.norm(x[-1:], "norm")


def frames(files, tokens):
    """Yields, for each greedy frame after a text prompt, the logits that its first code came from."""
    config = files.config
    weights = {name: files.tensor(name) for name in config.shapes()}
    slow, fast = (
        Stack(weights, SLOW, config.slow, len(tokens) + 64),
        Stack(weights, FAST, config.fast, config.codebooks),
    )
    semantic = slice(config.first_semantic, config.first_semantic + config.codebook_size)
    x, position = slow.weight("embeddings")[tokens], 0
    while True:
        hidden, position = slow(x, position), position + len(x)
        logits = F.linear(hidden, slow.weight("embeddings"))[0, semantic]
        codes = [logits.argmax()]
        F.linear(fast(hidden, 0), fast.weight("output"))
        for i in range(1, config.codebooks):
            codes.append(
                F.linear(fast(fast.weight("embeddings")[codes[-1], None], i), fast.weight("output")).argmax()
            )
        yield logits
        rows = fast.weight("codebook_embeddings")[
            torch.stack(codes) + torch.arange(config.codebooks) * config.codebook_size
        ]
        x = (slow.weight("embeddings")[semantic][codes[0]] + rows.sum(0))[None] / (
            config.codebooks + 1
        ) ** 0.5
