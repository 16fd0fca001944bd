"""Attention for speculative decoding: a tree of draft tokens sees a cache, and each node its ancestors."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import accumulate, product
from typing import Any, Self

import torch
from torch import Tensor

from offroad.base.errors import InputError
from offroad.shims.xformers.ops.fmha import memory_efficient_attention_partial, merge_attentions
from offroad.shims.xformers.ops.fmha._quantized import from_fp8

KERNELS = ["tree_attention"]
__all__ = [
    "TreeAttnMetadata",
    "construct_full_tree_choices",
    "construct_tree_choices",
    "get_full_tree_size",
    "tree_attention",
    "use_triton_splitk_for_prefix",
]

Node = tuple[int, ...]  # the choices that lead to it from the root


@dataclass
class TreeAttnMetadata:
    """Nodes are numbered level by level, with the root as 0. Only `child_node_indices` leaves the root out."""

    tree_choices: Sequence[Node]
    attention_bias: Tensor
    tree_indices: Tensor
    retrieval_indices: Tensor
    path_lengths: list[int]
    tree_seq_position_ids: Tensor
    parent_node_indices: Tensor
    child_node_indices: Tensor
    num_children_per_node: Tensor
    candidate_idx: Tensor
    num_nodes_per_level: Tensor
    num_nodes_per_level_cpu: Tensor
    num_children_per_node_at_level: list[Tensor]
    num_children_per_node_at_level_cpu: list[Tensor]
    subtree_sizes: list[int]

    @classmethod
    @lru_cache
    def from_tree_choices_cached(
        cls, tree_choices: tuple[Node, ...], dtype: torch.dtype | None = None, device: Any = None
    ) -> Self:
        return cls.from_tree_choices(tree_choices, dtype, device)

    @classmethod
    def from_tree_choices(
        cls, tree_choices: Sequence[Node], dtype: torch.dtype | None = None, device: Any = None
    ) -> Self:
        def tensor(values: Any, dtype: torch.dtype = torch.int64) -> Tensor:
            return torch.tensor(values, dtype=dtype, device=device)

        choices = sorted(map(tuple, tree_choices), key=lambda node: (len(node), node))
        nodes = [(), *choices]
        number = {node: at for at, node in enumerate(nodes)}
        if len(number) != len(nodes) or any(node[:-1] not in number for node in choices):
            raise InputError("tree_choices must list each node once, and the parent of each")
        lineage = {node: [number[node[:depth]] for depth in range(len(node) + 1)] for node in nodes}
        children: dict[Node, list[int]] = {node: [] for node in nodes}
        for at, node in enumerate(choices):
            children[node[:-1]].append(at)
        bias = torch.full((len(nodes), len(nodes)), -torch.inf, dtype=dtype, device="cpu")
        for node, seen in lineage.items():
            bias[number[node], seen] = 0

        levels = list(Counter(map(len, nodes)).values())
        # The candidates of all levels lie in one list, and each level has as many as its largest choice needs.
        widths = {len(node): 0 for node in nodes}
        for node in choices:
            widths[len(node)] = max(widths[len(node)], node[-1] + 1)
        firsts = list(accumulate(widths.values()))
        # A set's order, as upstream has it: of two paths that are as good, a program takes the first.
        paths = [lineage[node] for node in set(choices) if not children[node]]
        counts = tensor([len(each) for each in children.values()])
        most = max(1, *map(len, children.values()))
        return cls(
            tree_choices=choices,
            attention_bias=bias.to(counts.device),
            tree_indices=tensor([0, *(firsts[len(node) - 1] + node[-1] + 1 for node in choices)]),
            retrieval_indices=tensor([path + [-1] * (len(levels) - len(path)) for path in paths]),
            path_lengths=[len(path) for path in paths],
            tree_seq_position_ids=tensor([len(node) for node in nodes], torch.int32),
            parent_node_indices=tensor([number[node[:-1]] for node in choices]),
            child_node_indices=tensor(
                [(each + (each[-1:] or [0]) * most)[:most] for each in children.values()]
            ),
            num_children_per_node=counts,
            candidate_idx=tensor([children[node[:-1]].index(at) for at, node in enumerate(choices)]),
            num_nodes_per_level=tensor(levels),
            num_nodes_per_level_cpu=tensor(levels).cpu(),
            num_children_per_node_at_level=list(counts.split(levels)),
            num_children_per_node_at_level_cpu=list(counts.cpu().split(levels)),
            subtree_sizes=list(accumulate(levels)),
        )


def tree_attention(
    q: Tensor,
    spec_k: Tensor,
    spec_v: Tensor,
    cache_k: Tensor,
    cache_v: Tensor,
    spec_attn_bias: Tensor,
    prefix_attn_bias: Any,
    prefix_op: Any = None,
    suffix_op: Any = None,
    autotune: bool = False,
    quantized_kv_scales: tuple[Tensor, Tensor] | None = None,
) -> Tensor:
    """`prefix_op`, `suffix_op` and `autotune` pick kernels, and have no effect."""
    if quantized_kv_scales is not None and cache_k.dtype == torch.uint8:
        cache_k = from_fp8(cache_k, quantized_kv_scales[0], q.dtype)
        cache_v = from_fp8(cache_v, quantized_kv_scales[1], q.dtype)
    elif quantized_kv_scales is not None or cache_k.dtype == torch.uint8:
        raise InputError("quantized_kv_scales must be given if and only if the cache is uint8")
    queries, keys, values = (x.flatten(0, 1)[None] for x in (q, cache_k, cache_v))
    cached, cached_lse = memory_efficient_attention_partial(queries, keys, values, prefix_attn_bias)
    bias = spec_attn_bias.expand(q.shape[0], *q.shape[2:-1], *spec_attn_bias.shape)
    drafted, drafted_lse = memory_efficient_attention_partial(q, spec_k, spec_v, bias)
    cached_lse = cached_lse[0].unflatten(-1, q.shape[:2]).movedim(-2, 0)
    return merge_attentions([cached.view_as(drafted), drafted], [cached_lse, drafted_lse], False)[0]


def use_triton_splitk_for_prefix(B: int, G: int, tree_size: int) -> bool:
    """No kernel here is better for some sizes than another."""
    return False


def construct_tree_choices(branching: list[int]) -> list[Node]:
    return [node for depth in range(len(branching)) for node in product(*map(range, branching[: depth + 1]))]


def construct_full_tree_choices(tree_depth: int, branching: int) -> list[Node]:
    return construct_tree_choices([branching] * tree_depth)


def get_full_tree_size(tree_depth: int, branching: int) -> int:
    return sum(branching**depth for depth in range(tree_depth))
