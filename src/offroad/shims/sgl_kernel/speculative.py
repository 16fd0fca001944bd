"""The bookkeeping of SGLang's CPU engine: cache slots, and the tree of drafts in speculative decoding.

The arguments that are spelled `retrive_` are upstream's.
"""

import torch
from torch import Tensor

from offroad.base.errors import InputError
from offroad.shims.sgl_kernel._indices import fill_front, flat, spans, within

__all__ = [
    "assign_draft_cache_locs_contiguous_cpu",
    "assign_extend_cache_locs_cpu",
    "assign_req_to_token_pool_cpu",
    "build_tree_kernel_efficient_cpu",
    "fill_accept_out_cache_loc_cpu",
    "fill_bonus_tokens_cpu",
    "rotate_input_ids_cpu",
    "verify_tree_greedy_cpu",
]

_FULL_MASK, _DRAFTS_ONLY = 0, 1


def _cells(
    requests: Tensor, table: Tensor, starts: Tensor, ends: Tensor, pool_len: int
) -> tuple[Tensor, Tensor]:
    """The rows and columns of `table` that hold positions `starts` to `ends` of each request."""
    if table.dim() != 2 or table.shape[1] != pool_len:
        raise InputError(f"req_to_token must have shape (requests, {pool_len}), not {tuple(table.shape)}")
    if not requests.shape == starts.shape == ends.shape:
        raise InputError(f"there must be one start and one end for each of the {len(requests)} requests")
    request, position = spans("end_offset", starts, ends - starts)
    return within("req_pool_indices", requests[request], len(table)), within("a position", position, pool_len)


def assign_req_to_token_pool_cpu(
    req_pool_indices: Tensor,
    req_to_token: Tensor,
    start_offset: Tensor,
    end_offset: Tensor,
    out_cache_loc: Tensor,
    pool_len: int,
) -> None:
    """Write packed slots into each request's row."""
    rows, columns = _cells(req_pool_indices, req_to_token, start_offset, end_offset, pool_len)
    if out_cache_loc.numel() < len(rows):
        raise InputError(f"out_cache_loc has {out_cache_loc.numel()} items, but needs {len(rows)}")
    req_to_token[rows, columns] = out_cache_loc.flatten()[: len(rows)].to(req_to_token.dtype)


def assign_extend_cache_locs_cpu(
    req_pool_indices: Tensor,
    req_to_token: Tensor,
    start_offset: Tensor,
    end_offset: Tensor,
    out_cache_loc: Tensor,
    pool_len: int,
) -> None:
    """Pack each request's slots into `out_cache_loc`."""
    cells = _cells(req_pool_indices, req_to_token, start_offset, end_offset, pool_len)
    fill_front("out_cache_loc", out_cache_loc, req_to_token[cells])


def assign_draft_cache_locs_contiguous_cpu(
    req_pool_indices: Tensor,
    req_to_token: Tensor,
    seq_lens: Tensor,
    out_cache_loc: Tensor,
    pool_len: int,
    topk: int,
    num_steps: int,
) -> None:
    ends = seq_lens + topk * num_steps
    assign_extend_cache_locs_cpu(req_pool_indices, req_to_token, seq_lens, ends, out_cache_loc, pool_len)


def fill_bonus_tokens_cpu(
    accept_tokens: Tensor, accept_lens: Tensor, bonus_tokens: Tensor, accept_stride: int
) -> None:
    """Each request's last accepted token."""
    last = within("accept_lens - 1", accept_lens - 1, accept_stride)
    index = within("accept_stride", torch.arange(len(last)) * accept_stride + last, accept_tokens.numel())
    fill_front("bonus_tokens", bonus_tokens, accept_tokens.flatten()[index])


def fill_accept_out_cache_loc_cpu(
    accept_index: Tensor, out_cache_loc: Tensor, accept_out_cache_loc: Tensor
) -> None:
    """Pack the slots of the accepted tokens. The others have the index -1."""
    index = within("accept_index", accept_index[accept_index != -1], out_cache_loc.numel())
    fill_front("accept_out_cache_loc", accept_out_cache_loc, out_cache_loc.flatten()[index])


def rotate_input_ids_cpu(
    input_ids: Tensor,
    extend_start_loc: Tensor,
    extend_seq_lens: Tensor,
    topk_index: Tensor,
    select_index: Tensor | None = None,
) -> None:
    """Drop each request's first token. Its new one goes last, or at `select_index`."""
    ids, is_live = flat("input_ids", input_ids), extend_seq_lens > 0
    _, kept = spans("extend_seq_lens", extend_start_loc + 1, extend_seq_lens - is_live.long())
    within("extend_start_loc", extend_start_loc[is_live], len(ids))
    within("extend_seq_lens", kept, len(ids))
    last = extend_start_loc + extend_seq_lens - 1 if select_index is None else select_index
    last, new = within("select_index", last[is_live], len(ids)), topk_index.flatten()[: len(is_live)][is_live]
    ids[kept - 1] = ids[kept]
    ids[last] = new.to(ids.dtype)


def _parents(parent_list: Tensor, selected_index: Tensor, topk: int) -> Tensor:
    """Each node's parent, as (requests, nodes). Node 0 is the verified token, and its own parent."""
    groups = (
        selected_index // topk
    )  # `topk` candidates follow each parent, and the first group follows node 0
    parents = torch.zeros_like(groups)
    if bool(groups.any()):
        listed = parent_list.reshape(len(groups), -1)
        wanted = listed.gather(1, within("selected_index // topk", groups, listed.shape[1]))
        is_parent = (wanted[:, :, None] == selected_index[:, None]) & (groups != 0)[:, :, None]
        if not bool((is_parent.any(2) | (groups == 0)).all()):
            raise InputError("selected_index has a draft without its parent; the draft's scores may hold NaN")
        parents = (is_parent.byte().argmax(2) + 1) * (groups != 0)
    return torch.nn.functional.pad(parents, (1, 0))


def _first(is_wanted: Tensor) -> Tensor:
    """Along the last axis, or -1."""
    return is_wanted.byte().argmax(-1).masked_fill(~is_wanted.any(-1), -1)


def build_tree_kernel_efficient_cpu(
    parent_list: Tensor,
    selected_index: Tensor,
    verified_seq_len: Tensor,
    tree_mask: Tensor,
    positions: Tensor,
    retrive_index: Tensor,
    retrive_next_token: Tensor,
    retrive_next_sibling: Tensor,
    topk: int,
    depth: int,
    draft_token_num: int,
    tree_mask_mode: int,
) -> None:
    """From the chosen drafts, write each node's ancestors, position, number, first child and next sibling."""
    if tree_mask_mode not in (_FULL_MASK, _DRAFTS_ONLY):
        raise NotImplementedError(
            f"offroad does not support tree_mask_mode={int(tree_mask_mode)}, packed bits"
        )
    requests, nodes, lengths = len(verified_seq_len), draft_token_num, verified_seq_len.long()
    if selected_index.shape != (requests, nodes - 1):
        raise InputError(
            f"selected_index must have shape {(requests, nodes - 1)}, not {tuple(selected_index.shape)}"
        )
    parents, node = _parents(parent_list, selected_index.long(), topk), torch.arange(nodes)
    ancestor = node.expand(requests, nodes)
    sees = ancestor[:, :, None] == node
    for _ in range(depth):
        ancestor = parents.gather(1, ancestor)
        sees |= ancestor[:, :, None] == node
    if bool(ancestor.any()):
        raise InputError(f"the tree of drafts is deeper than depth = {depth}")

    # A row of the full mask starts with the verified tokens, which the caller has filled in.
    before = lengths * (tree_mask_mode == _FULL_MASK)
    widths = before + nodes
    starts = (widths.cumsum(0) - widths) * nodes + before
    cells = (starts[:, None] + widths[:, None] * node)[:, :, None] + node
    is_child = (parents[:, None] == node[:, None]) & (node > 0)
    is_later_sibling = (
        (parents[:, None] == parents[:, :, None]) & (node > node[:, None]) & (node[:, None] > 0)
    )
    results = {
        "positions": (positions, lengths[:, None] + sees.sum(2) - 1),
        "retrive_index": (retrive_index, torch.arange(requests * nodes)),
        "retrive_next_token": (retrive_next_token, _first(is_child)),
        "retrive_next_sibling": (retrive_next_sibling, _first(is_later_sibling)),
    }
    for name, (target, values) in results.items():
        flat(name, target, values.numel())
    mask = flat("tree_mask", tree_mask, int(widths.sum()) * nodes)
    mask[cells] = sees.to(mask.dtype)
    for name, (target, values) in results.items():
        fill_front(name, target, values)


def verify_tree_greedy_cpu(
    predicts: Tensor,
    accept_index: Tensor,
    accept_token_num: Tensor,
    candidates: Tensor,
    retrive_index: Tensor,
    retrive_next_token: Tensor,
    retrive_next_sibling: Tensor,
    target_predict: Tensor,
) -> None:
    """Follow each tree for as long as a child is the model's own token. Write that path, and the tokens along it."""
    requests, nodes = candidates.shape
    for name, links in {"next_token": retrive_next_token, "next_sibling": retrive_next_sibling}.items():
        within(f"retrive_{name}", links[links != -1], nodes)
    numbers = within("retrive_index", retrive_index, min(predicts.numel(), target_predict.numel()))
    if accept_index.dim() != 2 or len(accept_index) != requests or not accept_index.shape[1]:
        raise InputError(f"accept_index must have shape ({requests}, steps), not {tuple(accept_index.shape)}")
    chosen, counts = flat("predicts", predicts), flat("accept_token_num", accept_token_num, requests)
    targets = target_predict.flatten().tolist()

    paths = []
    rows = (
        x.reshape(requests, nodes).tolist()
        for x in (candidates, numbers, retrive_next_token, retrive_next_sibling)
    )
    for tokens, number, first_child, sibling in zip(*rows, strict=True):
        path, node = [number[0]], first_child[0]
        for _ in range(nodes):  # a tree has no circle, so no node is met twice
            if node == -1 or len(path) == accept_index.shape[1]:
                break
            if tokens[node] == targets[path[-1]]:
                path, node = [*path, number[node]], first_child[node]
            else:
                node = sibling[node]
        paths.append(path)
    for request, path in enumerate(paths):
        accept_index[request, : len(path)] = accept_index.new_tensor(path)
        counts[request] = len(path) - 1
        chosen[path] = chosen.new_tensor([targets[each] for each in path])
