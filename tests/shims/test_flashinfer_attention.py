"""FlashInfer's attention, against its definition in float64. Memory that a call must not read is NaN."""

import itertools
import math

import pytest
import torch
from support.ops import ints
from support.oracles import close, rotate

from offroad.base.errors import InputError
from offroad.shims import flashinfer
from offroad.shims.flashinfer import _masked

HEADS, KV_HEADS, DIM, PAGE = 6, 2, 16, 4
SLOPES = 2 ** -torch.tensor([2.0, 4, 6, 8, 1, 3])
QUERIES, KEYS = [3, 0, 9, 1, 2], [11, 5, 9, 8, 0]
WORKSPACE = torch.empty(8, dtype=torch.uint8)
FLOAT = {"q_data_type": "float32"}

OPTIONS = [
    {},
    {"window_left": 3, "sm_scale": 0.4},
    {"logits_soft_cap": 1.5},
    {"pos_encoding_mode": "ROPE_LLAMA", "rope_scale": 2.0, "rope_theta": 50.0},
    {"pos_encoding_mode": "ALIBI"},
]


def defined(q, k, v, causal=False, mask=None, sinks=None, **options):
    """One sequence's result and LSE."""
    q, k, v, shift = q.double(), k.double(), v.double(), len(k) - len(q)
    query, key = torch.arange(len(q))[:, None], torch.arange(len(k))
    if options.get("pos_encoding_mode") == "ROPE_LLAMA" and shift >= 0:
        how = {"dim": DIM, "base": options["rope_theta"], "stretch": options["rope_scale"]}
        q, k = rotate(torch.cat([q.new_zeros(shift, *q.shape[1:]), q]), **how)[shift:], rotate(k, **how)
    k, v = (x.repeat_interleave(HEADS // KV_HEADS, 1) for x in (k, v))
    scores = torch.einsum("qhd,khd->hqk", q, k) * options.get("sm_scale", DIM**-0.5)
    if cap := options.get("logits_soft_cap"):
        scores = cap * torch.tanh(scores / cap)
    if options.get("pos_encoding_mode") == "ALIBI":
        scores = scores + SLOPES[:, None, None] * (key - query)
    seen = key >= query + shift - options.get("window_left", 1000)
    seen &= mask if mask is not None else (key <= query + shift) | (not causal)
    scores = scores.masked_fill(~seen, -math.inf)
    lse = scores.logsumexp(-1) if sinks is None else scores.logsumexp(-1).logaddexp(sinks[:, None].double())
    return torch.einsum("hqk,khd->qhd", (scores - lse[..., None]).exp().nan_to_num(), v), lse.T / math.log(2)


def same(got, want, tolerance=2e-5):
    close(got[0], want[0], tolerance)
    assert got[1].dtype == torch.float32 and got[1].is_contiguous()
    torch.testing.assert_close(got[1].double(), want[1], atol=5 * tolerance, rtol=tolerance)


def edges(lengths):
    return ints(0, *itertools.accumulate(lengths))


class Problem:
    def __init__(self, queries=QUERIES, keys=KEYS, layout="NHD", dtype=torch.float32, page=PAGE):
        self.q = [torch.randn(count, HEADS, DIM).to(dtype) for count in queries]
        self.kv = [torch.randn(count, 2, KV_HEADS, DIM).to(dtype) for count in keys]
        self.packed, self.qo_indptr, self.kv_indptr = torch.cat(self.q), edges(queries), edges(keys)
        counts = [-(-count // page) for count in keys]
        indices = torch.randperm(63)[: sum(counts)].int() + 1
        self.pages = edges(counts), indices, ints(*[(count - 1) % page + 1 for count in keys])
        cache = torch.full((64, page, 2, KV_HEADS, DIM), math.nan, dtype=dtype)
        for kv, own in zip(self.kv, indices.split(counts), strict=True):
            place = torch.arange(len(kv))
            cache[own[place // page], place % page] = kv
        self.cache = cache.permute((0, 2, 1, 3, 4) if layout == "NHD" else (0, 2, 3, 1, 4)).contiguous()
        self.ragged = [x if layout == "NHD" else x.transpose(0, 1) for x in torch.cat(self.kv).unbind(1)]
        self.sizes, self.layout = (HEADS, KV_HEADS, DIM, page), layout

    def masks(self):
        return [torch.rand(len(q), len(kv)) < 0.6 for q, kv in zip(self.q, self.kv, strict=True)]

    def wanted(self, masks=None, **options):
        parts = zip(self.q, self.kv, masks or [None] * len(self.q), strict=True)
        states = [defined(q, *kv.unbind(1), mask=mask, **options) for q, kv, mask in parts]
        return [torch.cat(each) for each in zip(*states, strict=True)]

    def paged(self, **options):
        wrapper = flashinfer.BatchPrefillWithPagedKVCacheWrapper(WORKSPACE, self.layout)
        wrapper.plan(self.qo_indptr, *self.pages, *self.sizes, **FLOAT | options)
        return wrapper

    def unpaged(self, **options):
        wrapper = flashinfer.BatchPrefillWithRaggedKVCacheWrapper(WORKSPACE, self.layout)
        wrapper.plan(self.qo_indptr, self.kv_indptr, *self.sizes[:3], **FLOAT | options)
        return wrapper

    def decoder(self, **options):
        wrapper = flashinfer.BatchDecodeWithPagedKVCacheWrapper(WORKSPACE, self.layout)
        wrapper.plan(*self.pages, *self.sizes, **FLOAT | options)
        return wrapper


def test_prefill_and_decode(backend):
    for layout, causal, options in itertools.product(["NHD", "HND"], [False, True], OPTIONS):
        problem = Problem(layout=layout)
        want, planned = problem.wanted(causal=causal, **options), {"causal": causal, **options}
        same(problem.paged(**planned).run_return_lse(problem.packed, problem.cache), want)
        same(problem.unpaged(**planned).run_return_lse(problem.packed, *problem.ragged), want)
        kv = [x.narrow(layout.index("N"), 0, KEYS[0]) for x in problem.ragged]
        alone = flashinfer.single_prefill_with_kv_cache_return_lse(
            problem.q[0], *kv, kv_layout=layout, **planned
        )
        same(alone, [x[: QUERIES[0]] for x in want])
        alone = flashinfer.single_decode_with_kv_cache(
            problem.q[0][0], *kv, layout, return_lse=True, **options
        )
        same(alone, [x[0] for x in defined(problem.q[0][:1], *problem.kv[0].unbind(1), **options)])

        each = 2 if causal else 1
        problem = Problem([each] * len(KEYS), layout=layout)
        got = problem.decoder(q_len_per_req=each, **options).run_return_lse(
            problem.packed, problem.cache.unbind(1)
        )
        same(got, problem.wanted(causal=True, **options))


@pytest.mark.parametrize("options", OPTIONS)
@pytest.mark.parametrize("block", [4, 2048])
def test_a_custom_mask_replaces_causal(options, block, monkeypatch):
    monkeypatch.setattr(_masked, "_KEY_BLOCK", block)
    monkeypatch.setattr(_masked, "_SCORES_PER_BLOCK", 100 * block)
    problem = Problem()
    masks = problem.masks()
    want, flat = problem.wanted(masks, **options), torch.cat([mask.flatten() for mask in masks])
    packed, _ = flashinfer.segment_packbits(flat, edges(mask.numel() for mask in masks), "little")
    for given in ({"custom_mask": flat}, {"packed_custom_mask": packed, "custom_mask": ~flat}):
        same(
            problem.paged(causal=True, **given, **options).run_return_lse(problem.packed, problem.cache), want
        )
        same(problem.unpaged(**given, **options).run_return_lse(problem.packed, *problem.ragged), want)
    for given in ({"custom_mask": masks[0]}, {"packed_custom_mask": packed[:5]}):
        got = flashinfer.single_prefill_with_kv_cache_return_lse(
            problem.q[0], *problem.kv[0].unbind(1), **given, **options
        )
        same(got, [x[: QUERIES[0]] for x in want])


def test_a_later_plan_drops_the_mask_and_forward_replaces_the_options():
    problem = Problem()
    wrapper = problem.paged(custom_mask=torch.zeros(200, dtype=torch.bool))
    wrapper.begin_forward(problem.qo_indptr, *problem.pages, *problem.sizes, window_left=1, **FLOAT)
    same(wrapper.forward_return_lse(problem.packed, problem.cache, True), problem.wanted(causal=True))
    close(problem.unpaged(causal=True).forward(problem.packed, *problem.ragged), problem.wanted()[0])
    problem = Problem([1] * len(KEYS))
    close(
        problem.decoder().forward(problem.packed, problem.cache, sm_scale=0.1),
        problem.wanted(sm_scale=0.1)[0],
    )


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_precision_runs_on_the_native_op_and_fills_given_results(dtype, calls):
    problem, sinks = Problem([1] * len(KEYS), dtype=dtype, page=1), torch.randn(HEADS)
    out, lse = torch.empty_like(problem.packed), torch.empty(len(KEYS), HEADS)
    wrapper = problem.decoder(q_data_type=dtype, seq_lens=ints(*KEYS))
    assert (
        wrapper.run(problem.packed, problem.cache[:, :, 0], out=out, lse=lse, sinks=sinks, window_left=4)
        is out
    )
    same((out, lse), problem.wanted(sinks=sinks, window_left=4), 1e-2)
    assert calls() == {("attention", "native"): 1}


@pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, torch.float8_e5m2])
def test_fp8_and_its_scales(dtype):
    problem = Problem()
    problem.kv = [kv.to(dtype).float() for kv in problem.kv]
    got = problem.paged(kv_data_type=dtype).run_return_lse(
        problem.packed, problem.cache.to(dtype), q_scale=3.0, k_scale=0.5, v_scale=2.0
    )
    out, lse = problem.wanted(sm_scale=1.5 * DIM**-0.5)
    same(got, (2 * out, lse))

    tensors = [x.to(dtype) for x in (problem.q[0], *problem.kv[0].unbind(1))]
    scales = [torch.rand(x.shape[1]) + 0.5 for x in tensors]
    got = flashinfer.single_prefill_with_kv_cache(*tensors, *scales, torch.float16)
    assert got.dtype == torch.float16
    close(
        got, defined(*(x.float() * scale[:, None] for x, scale in zip(tensors, scales, strict=True)))[0], 1e-3
    )


def test_run_reads_the_index_tensors_as_they_are_now():
    problem = Problem([1, 1], [7, 3])
    problem.pages[2].sub_(1)
    wrapper = problem.decoder()
    problem.pages[2].add_(1)
    close(wrapper.run(problem.packed, problem.cache), problem.wanted()[0])


@pytest.mark.parametrize("options", OPTIONS)
def test_the_buffers_of_a_graph(options):
    buffers = [torch.full([size], 9999, dtype=torch.int32) for size in (3, 12, 2)]
    wrapper = flashinfer.CUDAGraphBatchDecodeWithPagedKVCacheWrapper(WORKSPACE, *buffers)
    for keys in ([20, 9], [2, 5]):
        problem = Problem([1, 1], keys)
        wrapper.plan(*problem.pages, *problem.sizes, **FLOAT, **options)
        same(wrapper.run_return_lse(problem.packed, problem.cache), problem.wanted(**options))
    problem = Problem([1, 1], [13, 17])
    flashinfer.fast_decode_plan(wrapper, *problem.pages, *problem.sizes, **options)
    for buffer, values in zip(buffers, problem.pages, strict=True):
        buffer[: len(values)] = values
    for keys, fault in (([30, 30], "indices must fit"), ([1], "indptr must fit")):
        with pytest.raises(InputError, match=fault):
            wrapper.plan(*Problem([1], keys).pages, *problem.sizes, **FLOAT)
    same(wrapper.run_return_lse(problem.packed, problem.cache), problem.wanted(**options))


def test_merging_gives_attention_over_all_keys():
    q, kv = torch.randn(4, HEADS, DIM), torch.randn(9, 2, KV_HEADS, DIM)
    a, b, empty = (
        flashinfer.single_prefill_with_kv_cache_return_lse(q, *part.unbind(1)) for part in kv.split([3, 6, 0])
    )
    want = defined(q, *kv.unbind(1))
    same(flashinfer.merge_state(*a, *b), want)
    same(flashinfer.merge_states(*(torch.stack(each, 1) for each in zip(a, empty, b, strict=True))), want)
    assert all(map(torch.equal, flashinfer.merge_state(*empty, *empty), empty))
    before = [x.clone() for x in a]
    flashinfer.merge_state_in_place(*a, *b, mask=torch.arange(4) < 3)
    same([x[:3] for x in a], [x[:3] for x in want])
    assert all(torch.equal(x[3], old[3]) for x, old in zip(a, before, strict=True))


def test_a_shared_prefix():
    problem = Problem([2, 3], [4, 7, 8])
    indptr, indices, last = problem.pages
    shared = problem.kv.pop()
    problem.kv = [torch.cat([shared, kv]) for kv in problem.kv]
    wrapper = flashinfer.MultiLevelCascadeAttentionWrapper(2, WORKSPACE)
    levels = [ints(0, 5), problem.qo_indptr], [indptr[2:], indptr[:3]], [indices] * 2, [last[2:], last[:2]]
    wrapper.plan(*levels, *problem.sizes, causal=True, **FLOAT)
    close(wrapper.run(problem.packed, problem.cache), problem.wanted(causal=True)[0])


def test_a_shared_prefix_that_is_not_paged():
    shared = torch.randn(5, 2, KV_HEADS, DIM).half()
    for kind, queries, options in (
        ("Decode", [1, 1], {}),
        ("Prefill", [2, 3], {"causal": True, "sm_scale": 0.4}),
    ):
        problem = Problem(queries, [4, 7], dtype=torch.half)
        problem.kv = [torch.cat([shared, kv]) for kv in problem.kv]
        wrapper = getattr(flashinfer, f"Batch{kind}WithSharedPrefixPagedKVCacheWrapper")(WORKSPACE)
        wrapper.begin_forward(*[problem.qo_indptr] * (kind == "Prefill"), *problem.pages, *problem.sizes)
        got = wrapper.forward(problem.packed, *shared.unbind(1), problem.cache, **options)
        close(got, problem.wanted(**options)[0], 2e-3)


@pytest.mark.parametrize("causal", [False, True])
def test_latent_attention(causal, backend):
    problem = Problem()
    q_pe = torch.randn(sum(QUERIES), HEADS, 8)
    ckv, kpe = problem.cache[:, 0, :, 0], problem.cache[:, 1, :, 0, :8]
    wrapper = flashinfer.mla.BatchMLAPagedAttentionWrapper(WORKSPACE)
    wrapper.plan(
        problem.qo_indptr,
        *problem.pages[:2],
        ints(*KEYS),
        HEADS,
        DIM,
        8,
        PAGE,
        causal,
        0.3,
        *[torch.float32] * 2,
    )
    states = []
    for q, kv in zip(torch.cat([problem.packed, q_pe], -1).split(QUERIES), problem.kv, strict=True):
        k = torch.cat([kv[:, 0, :1], kv[:, 1, :1, :8]], -1).expand(-1, KV_HEADS, -1)
        states.append(defined(q, k, k[..., :DIM], causal, sm_scale=0.3))
    out, lse = map(torch.cat, zip(*states, strict=True))
    same(wrapper.run(problem.packed, q_pe, ckv, kpe, return_lse=True), (out, lse))
    same(
        wrapper.run(problem.packed, q_pe, ckv, kpe, return_lse=True, return_lse_base_on_e=True),
        (out, lse * math.log(2)),
    )


@pytest.mark.parametrize("options", [*OPTIONS, {"custom_mask": torch.ones(200, dtype=torch.bool)}])
def test_run_reads_no_value(options):
    problem = Problem()
    wrapper = flashinfer.BatchPrefillWithPagedKVCacheWrapper(WORKSPACE.to("meta"))
    wrapper.plan(problem.qo_indptr, *problem.pages, *problem.sizes, **FLOAT, **options)
    out, lse = wrapper.run_return_lse(problem.packed.to("meta"), problem.cache.to("meta"))
    assert out.shape == problem.packed.shape and lse.shape == out.shape[:2]


def test_a_batch_of_nothing():
    problem = Problem([0], [0])
    for options in (*OPTIONS, {"custom_mask": torch.ones(0, dtype=torch.bool)}):
        assert problem.paged(**options).run(problem.packed, problem.cache).shape == (0, HEADS, DIM)


def replanned(p, **changes):
    given = dict(zip(("indptr", "indices", "last_page_len"), p.pages, strict=True)) | changes
    p.pages = tuple(given.values())
    return p


@pytest.mark.parametrize(
    ("call", "fault"),
    [
        (
            lambda p: flashinfer.BatchDecodeWithPagedKVCacheWrapper(WORKSPACE).run(p.packed, p.cache),
            "plan must",
        ),
        (lambda p: flashinfer.BatchDecodeWithPagedKVCacheWrapper(WORKSPACE, "NDH"), "kv_layout must"),
        (lambda p: flashinfer.BatchDecodeWithPagedKVCacheWrapper(WORKSPACE, "NHD", True), "buffer for"),
        (lambda p: p.paged(pos_encoding_mode="ROPE"), "pos_encoding_mode must"),
        (lambda p: p.paged(seq_lens=ints(*KEYS) + 1), "seq_lens disagrees"),
        (lambda p: p.paged(custom_mask=torch.ones(3, dtype=torch.bool)), "custom_mask has 3 items"),
        (lambda p: p.paged(packed_custom_mask=WORKSPACE), "packed_custom_mask has 8 bytes"),
        (lambda p: replanned(p, indptr=p.pages[0].flip(0)).paged(), "paged_kv_indptr must rise"),
        (lambda p: replanned(p, indices=p.pages[1][:-1]).paged(), "paged_kv_indptr must rise"),
        (lambda p: replanned(p, last_page_len=p.pages[2] + 4).decoder(), "last_page_len must lie"),
        (
            lambda p: replanned(p, indices=p.pages[1] + 64).paged().run(p.packed, p.cache),
            "kv_indices.*out of range",
        ),
        (
            lambda p: replanned(p, indices=-p.pages[1]).paged(**OPTIONS[3]).run(p.packed, p.cache),
            "names a page",
        ),
        (lambda p: p.unpaged(**OPTIONS[4]).run(p.packed, *(x[:-1] for x in p.ragged)), "kv_indptr runs past"),
        (lambda p: p.paged().run(p.packed.half(), p.cache), "q, as planned, must have dtype"),
        (lambda p: p.paged().run(p.packed[1:], p.cache), "q, as planned, must have shape"),
        (lambda p: p.paged().run(p.packed, p.cache.transpose(2, 3)), "k, as planned"),
        (lambda p: p.paged().run(p.packed, p.cache[:, :1]), "paged_kv_cache must"),
        (lambda p: p.paged().run(p.packed, p.cache, out=p.packed.half()), "out must"),
        (lambda p: p.paged().run(p.packed, p.cache, torch.ones(HEADS)), "fp8 queries only"),
    ],
)
def test_bad_input(call, fault):
    with pytest.raises(InputError, match=fault):
        call(Problem())


@pytest.mark.parametrize(
    ("call", "name"),
    [
        (lambda p: flashinfer.BatchDecodeWithPagedKVCacheWrapper(WORKSPACE, jit_args=[]), "jit_args"),
        (lambda p: flashinfer.BatchPrefillWithPagedKVCacheWrapper(WORKSPACE, backend="cudnn"), "cudnn"),
        (lambda p: p.paged(prefix_len_ptr=ints(1)), "prefix_len_ptr"),
        (lambda p: p.paged(kv_data_type=torch.uint8), "4-bit"),
        (lambda p: p.paged(pos_encoding_mode="ALIBI", logits_soft_cap=1.0), "logits_soft_cap with ALIBI"),
        (lambda p: p.decoder(window_right=2), "window_right"),
        (lambda p: p.decoder(block_tables=ints(1)), "block_tables"),
        (lambda p: p.paged().run(p.packed, p.cache, kv_cache_sf=p.cache), "kv_cache_sf"),
        (lambda p: p.paged(**OPTIONS[4]).run(p.packed, p.cache, sinks=SLOPES), "sinks"),
        (lambda p: p.unpaged().run(p.packed, *p.ragged, o_scale=2.0), "o_scale"),
    ],
)
def test_what_is_refused(call, name):
    with pytest.raises(NotImplementedError, match=name):
        call(Problem())


@pytest.mark.parametrize("is_masked", [False, True])
def test_block_sparse_attention(is_masked):
    blocks, inner = (
        torch.tensor([[1, 0, 1], [0, 0, 0], [0, 1, 1]]).bool(),
        torch.rand(3, 3, 2, 4) < (0.7 if is_masked else 1),
    )
    seen = (blocks[..., None, None] & inner).transpose(1, 2).reshape(6, 12)[:5]
    q, kv = torch.randn(5, HEADS, DIM), torch.randn(2, 12, KV_HEADS, DIM)
    wrapper = flashinfer.BlockSparseAttentionWrapper(WORKSPACE)
    mask = inner[blocks] if is_masked else None
    wrapper.plan(
        ints(0, 2, 2, 4),
        ints(0, 2, 1, 2),
        5,
        12,
        2,
        4,
        HEADS,
        KV_HEADS,
        DIM,
        mask,
        o_data_type="float32",
        **FLOAT,
    )
    same(wrapper.run(q, *kv, return_lse=True), defined(q, *kv, mask=seen))
    close(wrapper.forward(q, *kv, sm_scale=0.1), defined(q, *kv, mask=seen, sm_scale=0.1)[0])
