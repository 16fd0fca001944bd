"""sgl_kernel beyond attention. tests/upstream compares its bookkeeping with SGLang's own Triton kernels."""

import pytest
import torch
from support.processes import hosted

from offroad.base.errors import InputError
from offroad.shims import sgl_kernel as ours


def test_murmur_hash_is_an_operator():
    """The values are those of MurmurHash3_x86_32 on the bytes of (seed u64, position u32, column u32)."""
    hosted(
        """
        import sgl_kernel, torch
        seeds = torch.tensor([1000, 0x123456789ABCDEF0, 2**64 - 1], dtype=torch.uint64)
        got = torch.ops.sgl_kernel.murmur_hash32_cpu.default(seeds, torch.tensor([3, 456, 0]), torch.arange(2))
        assert got.dtype == torch.uint32
        assert got.tolist() == [[268152147, 2845435519], [3746406971, 2891010872], [1040203207, 3095785655]], got.tolist()
        assert not hasattr(torch.ops.sgl_kernel, "convert_weight_packed")
        """
    )


def test_slots_are_all_read_before_any_is_written():
    buffers = [torch.randn(6, 2, 4), torch.randn(6, 3).half()]
    want = [x[[0, 3, 1, 2, 4, 5]] for x in buffers]
    pointers = torch.tensor([x.data_ptr() for x in buffers], dtype=torch.uint64)
    strides = torch.tensor([x[0].nbytes for x in buffers])
    with pytest.raises(InputError, match="src_loc gives the index -1"):
        ours.copy_all_layer_kv_cache_cpu(pointers, strides, torch.tensor([1, 2]), torch.tensor([0, -1]))
    ours.copy_all_layer_kv_cache_cpu(pointers, strides, torch.tensor([2, 3, 1]), torch.tensor([1, 2, 3]))
    assert all(map(torch.equal, buffers, want))


def integers(*values):
    return torch.tensor(values)


TABLE, ROWS, SLOTS = torch.zeros(2, 8, dtype=torch.int32), integers(0, 1), torch.arange(1, 7)
TREE = (integers(3), torch.ones(9, dtype=torch.bool), *torch.full((4, 3), -1))
REFUSALS = {
    "outside .0, 8": ("assign_req_to_token_pool", ROWS, TABLE, integers(0, 6), integers(2, 9), SLOTS, 8),
    "req_pool_indices gives": ("assign_req_to_token_pool", ROWS - 1, TABLE, ROWS, ROWS + 1, SLOTS, 8),
    "has 6 items, but needs 8": ("assign_extend_cache_locs", ROWS, TABLE, ROWS, ROWS + 4, SLOTS, 8),
    "of 0 or more": ("assign_extend_cache_locs", ROWS, TABLE, ROWS + 1, ROWS, SLOTS, 8),
    "accept_lens - 1 gives": ("fill_bonus_tokens", SLOTS, ROWS, ROWS, 3),
    "accept_index gives": ("fill_accept_out_cache_loc", integers(0, 6), SLOTS, ROWS),
    "select_index gives": ("rotate_input_ids", SLOTS, integers(0), integers(4), ROWS, integers(6)),
    "without its parent": (
        "build_tree_kernel_efficient",
        integers([-1, 0, 1]),
        integers([0, 4]),
        *TREE,
        2,
        2,
        3,
        1,
    ),
    "deeper than": ("build_tree_kernel_efficient", integers([-1, 0, 1]), integers([0, 2]), *TREE, 2, 1, 3, 1),
    "tree_mask has 9": (
        "build_tree_kernel_efficient",
        integers([-1, 0, 1]),
        integers([0, 2]),
        *TREE,
        2,
        2,
        3,
        0,
    ),
}


@pytest.mark.parametrize("words", REFUSALS)
def test_a_bad_index_is_refused_before_any_write(words):
    name, *arguments = REFUSALS[words]
    given = [x.clone() if isinstance(x, torch.Tensor) else x for x in arguments]
    with pytest.raises(InputError, match=words):
        getattr(ours, f"{name}_cpu")(*given)
    torch.testing.assert_close(given, arguments)


def test_merged_states_are_attention_over_all_keys():
    scores, values = torch.randn(3, 2, 9), torch.randn(9, 4)
    scores[0, :, :5] = -torch.inf
    parts = [
        (scores[..., keys].softmax(-1) @ values[keys], scores[..., keys].logsumexp(-1))
        for keys in (slice(5), slice(5, 9))
    ]
    parts[0][1][0, 0] = torch.inf  # FlashAttention 2's mark for no keys
    out = torch.empty(3, 2, 4)
    got = ours.merge_state_v2(*parts[0], *parts[1], out)
    torch.testing.assert_close(got, (scores.softmax(-1) @ values, scores.logsumexp(-1)))
    assert got[0] is out


@pytest.mark.parametrize("has_key", [True, False])
def test_rotary_takes_a_table_in_the_querys_dtype(has_key):
    (query, key), table = torch.randn(2, 3, 16).bfloat16(), torch.randn(9, 8).bfloat16()
    positions = torch.tensor([7, 0, 2])
    turns = torch.complex(*table[positions, None].float().chunk(2, -1))
    given = [query, key] if has_key else [query]
    wanted = [torch.complex(*x.view(3, 2, 8).float().chunk(2, -1)) * turns for x in given]
    ours.rotary_embedding(positions, query, key if has_key else None, 8, table)
    for got, want in zip(given, wanted, strict=True):
        torch.testing.assert_close(got, torch.cat([want.real, want.imag], -1).flatten(1).bfloat16())
