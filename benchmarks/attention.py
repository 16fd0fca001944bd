"""Append to a KV cache, then attend causally. Each contender gets the cache in the layout that it likes."""

import torch
from torch.nn.functional import scaled_dot_product_attention as sdpa

import offroad
from benchmarks import peers
from benchmarks.harness import Contender, Unavailable

TITLE = "Attention"
SHAPES = {  # name: lengths with the new tokens, new tokens, and (heads, KV heads, size)
    "11 positions, batch 1": ([11], 1, (32, 8, 128)),
    "11 positions, batch 16": ([11] * 16, 1, (32, 8, 128)),
    "ragged decode": ([4096, 3072, 2048, 1536, 1024, 512, 256, 128], 1, (32, 8, 128)),
    "prefill 2,048": ([2048], 2048, (32, 8, 128)),
}
OTHER_SHAPES = {
    "decode 1,000, 14/2 heads of 64": ([1000], 1, (14, 2, 64)),
    "decode 4 x 300, 16/16 heads of 96": ([300] * 4, 1, (16, 16, 96)),
    "decode 3,000, 8/2 heads of 256": ([3000], 1, (8, 2, 256)),
    "decode 2 x 200, 32/1 heads of 128": ([200] * 2, 1, (32, 1, 128)),
    "prefill 8 x 24, 12/12 heads of 64": ([24] * 8, 24, (12, 12, 64)),
    "prefill 500, 9/3 heads of 64": ([500], 500, (9, 3, 64)),
    "prefill 300, 8/2 heads of 256": ([300], 300, (8, 2, 256)),
}


class Case:
    def __init__(self, name, dtype):
        self.name, self.dtype = name, dtype
        self.lengths, self.new, (self.heads, self.kv_heads, self.dim) = (SHAPES | OTHER_SHAPES)[name]
        self.batch, self.capacity = len(self.lengths), max(self.lengths)
        self.held = torch.tensor(self.lengths, dtype=torch.int32) - self.new
        torch.manual_seed(0)
        self.q = torch.randn(self.batch, self.new, self.heads, self.dim).to(dtype)
        self.k, self.v = torch.randn(2, self.batch, self.new, self.kv_heads, self.dim).to(dtype)
        self.caches = torch.randn(2, self.batch, self.capacity, self.kv_heads, self.dim).to(dtype)

        pairs = sum(self.new * length - self.new * (self.new - 1) // 2 for length in self.lengths)
        self.flops = 4 * pairs * self.heads * self.dim
        self.bytes = 2 * (sum(self.lengths) * self.kv_heads * self.dim + self.q.numel()) * dtype.itemsize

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


def cases(shapes):
    return (Case(name, dtype) for name in shapes for dtype in (torch.float32, torch.bfloat16))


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
        run, lambda outs: torch.cat(outs).reshape(case.batch, case.heads, case.new, case.dim).transpose(1, 2)
    )


def torch_sdpa(case):
    return _torch_contender(case, lambda q, k, v: sdpa(q, k, v, is_causal=case.new > 1, enable_gqa=True))


def torch_folded(case):
    """A group's heads pose as the tokens of one head, so that each KV head is read once."""
    if case.new > 1:
        raise Unavailable("for one-token decoding only")
    return _torch_contender(
        case, lambda q, k, v: sdpa(q.view(-1, case.kv_heads, case.heads // case.kv_heads, case.dim), k, v)
    )


def onnxruntime(case):
    caches = case.head_major_caches()
    totals = torch.tensor(case.lengths, dtype=torch.int32)
    inputs = [*(x.flatten(2) for x in (case.q, case.k, case.v)), *caches, totals - 1, totals.max()[None]]
    outputs = [torch.empty_like(inputs[0]), *caches]
    return Contender(
        peers.onnx_node(
            "GroupQueryAttention", inputs, outputs, num_heads=case.heads, kv_num_heads=case.kv_heads
        )
    )


def vllm_cpu(case):
    ops, page = peers.vllm_ops(), 128
    pages = -(-case.capacity // page)
    table = torch.arange(case.batch * pages, dtype=torch.int32).view(case.batch, pages)
    k_cache, v_cache = torch.zeros(table.numel(), case.kv_heads, 2 * page, case.dim, dtype=case.dtype).chunk(
        2, 2
    )
    slots = torch.arange(case.batch)[:, None] * pages * page + torch.arange(case.capacity)
    ops.cpu_attn_reshape_and_cache(*case.caches.flatten(1, 2), k_cache, v_cache, slots.flatten(), "vec")

    q, k, v = (x.flatten(0, 1) for x in (case.q, case.k, case.v))
    new_slots = (slots[:, : case.new] + case.held[:, None]).flatten()
    lengths, starts = case.held + case.new, torch.arange(case.batch + 1, dtype=torch.int32) * case.new
    plan = ops.get_scheduler_metadata(
        case.batch,
        case.heads,
        case.kv_heads,
        case.dim,
        lengths,
        case.dtype,
        starts,
        True,
        -1,
        "vec",
        True,
        None,
    )
    append, attend, out = ops.cpu_attn_reshape_and_cache, ops.cpu_attention_with_kv_cache, torch.empty_like(q)

    def run():
        append(k, v, k_cache, v_cache, new_slots, "vec")
        attend(
            q,
            k_cache,
            v_cache,
            out,
            starts,
            lengths,
            case.dim**-0.5,
            True,
            None,
            -1,
            table,
            0.0,
            plan,
            None,
            None,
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
