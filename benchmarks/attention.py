"""Append to a KV cache, then attend causally. Each contender gets the cache in the layout that it likes."""

import torch
from torch.nn.functional import scaled_dot_product_attention as sdpa

import offroad
from benchmarks import peers
from benchmarks.harness import Contender, Unavailable

TITLE = "Attention"
HEADS, KV_HEADS, DIM = 32, 8, 128
SHAPES = {  # name: lengths with the new tokens, new tokens
    "11 positions, batch 1": ([11], 1),
    "11 positions, batch 16": ([11] * 16, 1),
    "ragged decode": ([4096, 3072, 2048, 1536, 1024, 512, 256, 128], 1),
    "prefill 2,048": ([2048], 2048),
}


class Case:
    def __init__(self, name, dtype):
        self.name, self.dtype = name, dtype
        self.lengths, self.new = SHAPES[name]
        self.batch, self.capacity = len(self.lengths), max(self.lengths)
        self.held = torch.tensor(self.lengths, dtype=torch.int32) - self.new
        torch.manual_seed(0)
        self.q = torch.randn(self.batch, self.new, HEADS, DIM).to(dtype)
        self.k, self.v = torch.randn(2, self.batch, self.new, KV_HEADS, DIM).to(dtype)
        self.caches = torch.randn(2, self.batch, self.capacity, KV_HEADS, DIM).to(dtype)

        pairs = sum(self.new * length - self.new * (self.new - 1) // 2 for length in self.lengths)
        self.flops = 4 * pairs * HEADS * DIM
        self.bytes = 2 * (sum(self.lengths) * KV_HEADS * DIM + self.q.numel()) * dtype.itemsize

    def head_major_caches(self):
        return self.caches.transpose(2, 3).clone(memory_format=torch.contiguous_format).unbind()

    def expected(self):
        rows = []
        for b, held in enumerate(self.held.tolist()):
            k, v = (
                torch.cat([cache[b, :held], new[b]])
                for cache, new in zip(self.caches, (self.k, self.v), strict=True)
            )
            q, k, v = (x.double().transpose(0, 1)[None] for x in (self.q[b], k, v))
            rows.append(sdpa(q, k, v, is_causal=self.new > 1, enable_gqa=True).transpose(1, 2))
        return torch.cat(rows)


def cases():
    return (Case(name, dtype) for name in SHAPES for dtype in (torch.float32, torch.bfloat16))


def ours(case):
    attend = offroad.resolve("flash_attn.flash_attn_with_kvcache")
    q, k, v, held, (k_cache, v_cache) = case.q, case.k, case.v, case.held, case.caches.clone()
    return Contender(lambda: attend(q, k_cache, v_cache, k, v, cache_seqlens=held, causal=True))


def _torch_contender(case, attend):
    """Equal lengths use slices. Ragged ones go a sequence at a time, which beats a mask on a CPU."""
    k_cache, v_cache = case.head_major_caches()
    q, k, v = (x.transpose(1, 2) for x in (case.q, case.k, case.v))
    rows = [slice(None)] if len(set(case.lengths)) == 1 else [slice(b, b + 1) for b in range(case.batch)]
    steps = [
        (
            q[row],
            k[row],
            v[row],
            k_cache[row, :, :length],
            v_cache[row, :, :length],
            slice(length - case.new, length),
        )
        for row, length in zip(rows, case.lengths, strict=False)
    ]

    def run():
        outs = []
        for queries, new_keys, new_values, keys, values, slots in steps:
            keys[:, :, slots], values[:, :, slots] = new_keys, new_values
            outs.append(attend(queries, keys, values))
        return outs

    return Contender(
        run, lambda outs: torch.cat(outs).reshape(case.batch, HEADS, case.new, DIM).transpose(1, 2)
    )


def torch_sdpa(case):
    return _torch_contender(case, lambda q, k, v: sdpa(q, k, v, is_causal=case.new > 1, enable_gqa=True))


def torch_folded(case):
    """A group's heads pose as the tokens of one head, so that each KV head is read once."""
    if case.new > 1:
        raise Unavailable("for one-token decoding only")
    return _torch_contender(case, lambda q, k, v: sdpa(q.view(-1, KV_HEADS, HEADS // KV_HEADS, DIM), k, v))


def onnxruntime(case):
    caches = case.head_major_caches()
    totals = torch.tensor(case.lengths, dtype=torch.int32)
    inputs = [*(x.flatten(2) for x in (case.q, case.k, case.v)), *caches, totals - 1, totals.max()[None]]
    outputs = [torch.empty_like(inputs[0]), *caches]
    return Contender(
        peers.onnx_node("GroupQueryAttention", inputs, outputs, num_heads=HEADS, kv_num_heads=KV_HEADS)
    )


def vllm_cpu(case):
    ops, page = peers.vllm_ops(), 128
    pages = -(-case.capacity // page)
    table = torch.arange(case.batch * pages, dtype=torch.int32).view(case.batch, pages)
    k_cache, v_cache = torch.zeros(table.numel(), KV_HEADS, 2 * page, DIM, dtype=case.dtype).chunk(2, 2)
    slots = torch.arange(case.batch)[:, None] * pages * page + torch.arange(case.capacity)
    ops.cpu_attn_reshape_and_cache(*case.caches.flatten(1, 2), k_cache, v_cache, slots.flatten(), "vec")

    q, k, v = (x.flatten(0, 1) for x in (case.q, case.k, case.v))
    new_slots = (slots[:, : case.new] + case.held[:, None]).flatten()
    lengths, starts = case.held + case.new, torch.arange(case.batch + 1, dtype=torch.int32) * case.new
    plan = ops.get_scheduler_metadata(
        case.batch, HEADS, KV_HEADS, DIM, lengths, case.dtype, starts, True, -1, "vec", True, None
    )
    append, attend, out = ops.cpu_attn_reshape_and_cache, ops.cpu_attention_with_kv_cache, torch.empty_like(q)

    def run():
        append(k, v, k_cache, v_cache, new_slots, "vec")
        attend(
            q, k_cache, v_cache, out, starts, lengths, DIM**-0.5, True, None, -1, table, 0.0, plan, None, None
        )
        return out

    return Contender(run)


CONTENDERS = {
    "offroad": ours,
    "torch SDPA": torch_sdpa,
    "SDPA, folded": torch_folded,
    "onnxruntime": onnxruntime,
    "vllm-cpu": vllm_cpu,
}
