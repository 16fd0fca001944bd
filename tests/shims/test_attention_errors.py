"""Bad input raises, by the caller's name for the argument, before any write."""

import math

import pytest
import torch
from support.ops import ints, same

from offroad import resolve

FA2, FA3, SGL = "flash_attn", "flash_attn_interface", "sgl_kernel.flash_attn"
TABLE = ints([0, 1], [2, 3])
ROTARY = {"rotary_cos": torch.ones(8, 4), "rotary_sin": torch.zeros(8, 4)}
PAGES = {"k_cache": torch.randn(4, 4, 2, 16), "v_cache": torch.randn(4, 4, 2, 16)}

CACHED = [
    ({"cache_seqlens": ints(1, 7)}, r"cache_seqlens\[1\] = 7 is out of range: the most is 6"),
    ({"cache_seqlens": ints(1, 2**31 - 1)}, r"cache_seqlens\[1\]"),
    ({"cache_seqlens": ints(1, -1)}, r"cache_seqlens\[1\] = -1 is negative"),
    ({"cache_seqlens": -1}, "cache_seqlens = -1 is negative"),
    ({"cache_seqlens": 7}, "cache_seqlens"),
    ({"cache_seqlens": 2**40}, "cache_seqlens"),
    ({"cache_seqlens": None}, "k was given without cache_seqlens"),
    ({"cache_seqlens": [1, 2]}, "cache_seqlens must be a tensor"),
    ({"cache_seqlens": ints(1)}, r"cache_seqlens must have shape \(2\)"),
    ({"cache_seqlens": torch.tensor([1, 2])}, "cache_seqlens must have dtype torch.int32"),
    ({"cache_seqlens": ints(1, 2).to("meta")}, "cache_seqlens is on meta"),
    ({"v": None}, "k was given without v"),
    ({"k": None}, "v was given without k"),
    ({"q": None}, "q must be a tensor"),
    ({"q": torch.randn(2, 2, 3, 16)}, "q has 3 heads.*2 heads of k_cache"),
    ({"q": torch.randn(2, 2, 4, 8)}, "k_cache must have shape"),
    ({"q": torch.randn(3, 2, 4, 16), "cache_seqlens": 1}, "k_cache has 2 rows"),
    ({"q": torch.randn(2, 4, 16)}, "q must have shape"),
    ({"q": torch.randn(2, 2, 4, 16).half()}, "k_cache must have dtype torch.float16, as q has"),
    ({"q": torch.randn(2, 2, 4, 16).double()}, "q must have dtype"),
    ({"q": torch.randn(2, 2, 4, 16).to_sparse()}, "q must be a dense tensor"),
    ({"v": torch.randn(2, 2, 2, 16).bfloat16()}, "^v must have dtype"),
    ({"v": torch.randn(2, 1, 2, 16)}, "^v must have shape"),
    ({"k": torch.randn(2, 2, 1, 16)}, "^k must have shape"),
    ({"v_cache": torch.randn(2, 7, 2, 16)}, "v_cache must have shape"),
    ({"v_cache": torch.randn(1, 8, 2, 16).expand(2, -1, -1, -1)}, "v_cache is written in place"),
    ({"cache_batch_idx": ints(0, 2)}, r"cache_batch_idx\[1\] = 2"),
    ({"cache_batch_idx": ints(0, -1)}, r"cache_batch_idx\[1\] = -1"),
    ({"cache_leftpad": ints(0, 7)}, r"cache_leftpad\[1\] = 7"),
    ({"cache_leftpad": ints(0, -1)}, r"cache_leftpad\[1\] = -1"),
    ({**PAGES, "TABLE": ints([0, 1], [2, 4])}, r"TABLE\[1, 1\] = 4 is out of range: k_cache has 4 pages"),
    ({**PAGES, "TABLE": ints([0, 1], [-1, 3])}, r"TABLE\[1, 0\] = -1"),
    ({**PAGES, "TABLE": TABLE[:, :1]}, r"cache_seqlens\[1\]"),
    ({**PAGES, "TABLE": TABLE[:1]}, "TABLE must have shape"),
    ({"rotary_cos": torch.ones(8, 4)}, "rotary_cos was given without rotary_sin"),
    ({**ROTARY, "k": None, "v": None}, "rotary_cos was given without k"),
    ({name: table[:5] for name, table in ROTARY.items()}, "positions in rotary_cos"),
    ({name: table.half() for name, table in ROTARY.items()}, "rotary_cos must have dtype"),
    ({name: table.repeat(1, 3) for name, table in ROTARY.items()}, "rotary_cos rotates 24 dims"),
    ({"softcap": -1.0}, "softcap"),
    ({"softmax_scale": math.nan}, "softmax_scale"),
    ({"window_size": 4}, "window_size"),
]


def cached_arguments():
    k, v = torch.randn(2, 2, 2, 2, 16)
    k_cache, v_cache = torch.randn(2, 2, 8, 2, 16)
    return {
        "q": torch.randn(2, 2, 4, 16),
        "k_cache": k_cache,
        "v_cache": v_cache,
        "k": k,
        "v": v,
        "cache_seqlens": ints(1, 4),
    }


def assert_refused(function, arguments, message, error=ValueError):
    before = {name: arguments[name].clone() for name in ("k_cache", "v_cache") if name in arguments}
    with pytest.raises(error, match=message):
        function(**arguments)
    assert all(same(arguments[name], cache) for name, cache in before.items())


@pytest.mark.parametrize(("change", "message"), CACHED, ids=[message for _, message in CACHED])
def test_cached(change, message, backend):
    for dialect in (FA2, FA3, SGL):
        table = "block_table" if dialect == FA2 else "page_table"
        arguments = cached_arguments() | {
            name.replace("TABLE", table): value for name, value in change.items()
        }
        assert_refused(
            resolve(f"{dialect}.flash_attn_with_kvcache"), arguments, message.replace("TABLE", table)
        )


@pytest.mark.parametrize(
    ("change", "message", "error"),
    [
        ({"out": torch.empty(2, 2, 4, 8)}, "out must have shape", ValueError),
        ({"out": torch.empty(2, 2, 4, 16).half()}, "out must have shape", ValueError),
        ({"sinks": torch.ones(2)}, "sinks must have shape", ValueError),
        ({"attention_chunk": -2}, "attention_chunk is negative", ValueError),
        ({**ROTARY, "rotary_seqlens": ints(0, 7)}, r"rotary_seqlens\[1\]", ValueError),
        ({"score_mod": print}, "score_mod", NotImplementedError),
        ({"aux_tensors": []}, "aux_tensors", NotImplementedError),
        ({"ver": 4}, "ver=4", NotImplementedError),
    ],
)
def test_sglang_extras(change, message, error, backend):
    assert_refused(resolve(f"{SGL}.flash_attn_with_kvcache"), cached_arguments() | change, message, error)


def packed_arguments():
    q, k, v = torch.randn(3, 9, 2, 8)
    edges = ints(0, 4, 9)
    return {
        "q": q,
        "k": k,
        "v": v,
        "cu_seqlens_q": edges,
        "cu_seqlens_k": edges,
        "max_seqlen_q": 5,
        "max_seqlen_k": 5,
    }


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"cu_seqlens_q": ints(0, 5, 10)}, "cu_seqlens_q must rise from 0 to at most 9"),
        ({"cu_seqlens_k": ints(0, 5, 4)}, "cu_seqlens_k must rise"),
        ({"cu_seqlens_k": ints(-1, 4, 9)}, "cu_seqlens_k must rise"),
        ({"cu_seqlens_k": ints(0, 9)}, "cu_seqlens_k must have shape"),
        ({"cu_seqlens_q": ints()}, "cu_seqlens_q is empty"),
        ({"max_seqlen_q": 4}, "max_seqlen_q = 4, but sequence 1 has 5"),
        ({"max_seqlen_k": 4}, "max_seqlen_k = 4"),
        ({"seqused_k": ints(5, 5)}, r"seqused_k\[0\] = 5"),
        ({"seqused_q": ints(1, -1)}, r"seqused_q\[1\]"),
    ],
)
def test_packed(change, message, backend):
    assert_refused(resolve(f"{FA3}.flash_attn_varlen_func"), packed_arguments() | change, message)


@pytest.mark.parametrize(
    ("dialect", "change"),
    [
        (FA2, {"dropout_p": 0.1}),
        (SGL, {"page_table": TABLE}),
        *(
            ("vllm.vllm_flash_attn", {name: value})
            for name, value in {
                "dropout_p": 0.1, "return_attn_probs": True, "output_scale": torch.ones(1), "cp_world_size": 2,
                "cp_rank": 1, "cp_tot_seqused_k": ints(1, 1), "mask_mod": print, "block_sparse_tensors": (),
                "aux_tensors": [], "aux_tensor_leading_dims": [1], "dynamic_causal": ints(0, 1),
                "gather_kv_indices": TABLE, "gather_kv_valid_length": ints(1, 1),
            }.items()
        ),
    ],
)  # fmt: skip
def test_unsupported_arguments_are_refused(dialect, change):
    function = resolve(f"{dialect}.flash_attn_varlen_func")
    assert_refused(function, packed_arguments() | change, next(iter(change)), NotImplementedError)


def test_dense_batches_must_match(backend):
    k, v = torch.randn(2, 3, 4, 2, 8)
    with pytest.raises(RuntimeError, match=r"k must have shape \(2, tokens"):  # upstream's type of error
        resolve(f"{FA2}.flash_attn_func")(torch.randn(2, 4, 2, 8), k, v)


def test_a_sequence_past_the_limit_is_refused_before_any_work(backend, monkeypatch):
    monkeypatch.delattr("offroad.ops.attention.sdpa.whole")
    k = torch.zeros(1, 1, 1, 8).expand(1, 2**30 + 1, 1, 8)
    with pytest.raises(ValueError, match="past the limit"):
        resolve(f"{FA2}.flash_attn_func")(k[:, :1], k, k)
