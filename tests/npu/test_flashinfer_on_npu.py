"""On the emulated npu, FlashInfer's stand-in gives what it gives on the CPU. Only `plan` reads values back."""

import pytest
import torch
from support import npu
from support.ops import ints
from support.oracles import close

from offroad.shims import flashinfer


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"pos_encoding_mode": "ROPE_LLAMA"},
        {"pos_encoding_mode": "ALIBI"},
        {"custom_mask": torch.arange(23) % 3 > 0},
    ],
)
def test_a_step(options):
    tensors = (
        torch.randn(4, 4, 16),
        torch.randn(6, 2, 4, 1, 16),
        torch.randn(8, 16),
        ints(0, 3, 4),
        ints(7, 2),
    )
    pages = ints(0, 2, 3), ints(4, 1, 5), ints(3, 2)

    def step(wrapper, x, cache, table, qo_indptr, lengths, indptr, indices, last):
        sequences, positions = flashinfer.get_batch_indices_positions(qo_indptr, lengths, 4)
        q, k, v = flashinfer.gemma_rmsnorm(x, table[0]).split([2, 1, 1], 1)
        flashinfer.apply_rope_with_cos_sin_cache_inplace(positions, q, k, 16, table)
        flashinfer.append_paged_kv_cache(k, v, sequences, positions, cache, indices, indptr, last)
        state = wrapper.run_return_lse(q, cache)
        out, lse = flashinfer.merge_state(*state, q, state[1])
        logits = flashinfer.silu_and_mul(out).flatten(1)
        return out, lse, flashinfer.top_k_top_p_sampling_from_logits(logits, 5, 0.9, seed=1, offset=0)

    results = []
    for device in ("npu", "cpu"):
        placed = [x.to(device, copy=True) for x in (*tensors, *pages)]
        wrapper = flashinfer.BatchPrefillWithPagedKVCacheWrapper(placed[0])
        wrapper.plan(placed[3], *placed[5:], 2, 1, 16, 4, q_data_type="float32", **options)
        results.append(npu.without_sync(step)(wrapper, *placed))
    for got, want in zip(*results, strict=True):
        close(got.cpu(), want)
