"""FlashAttention as its older releases had it, and the packages beside it."""

import inspect
import pickle

import pytest
import torch
from support.oracles import attend, close, linear, mha, randomise, visible

import offroad
from offroad.catalog import versions

QUERIES, KEYS = [0, 5, 7, 10], [0, 3, 9, 12]


@pytest.fixture
def play():
    yield lambda request: versions.choose(versions.parse(request))
    versions.choose({})


def interface(name):
    return offroad.resolve(f"flash_attn.flash_attn_interface.{name}")


def packed():
    """q, k and v, and their layout. One sequence has more queries than keys, and one has fewer."""
    edges = (torch.tensor(edges, dtype=torch.int32) for edges in (QUERIES, KEYS))
    return (torch.randn(10, 2, 8), *torch.randn(2, 12, 2, 8)), (*edges, 5, 6)


def each(q, k, v, corner):
    parts = zip(
        q.tensor_split(QUERIES[1:-1]), k.tensor_split(KEYS[1:-1]), v.tensor_split(KEYS[1:-1]), strict=True
    )
    return torch.cat([attend(q, k, v, visible(len(q), len(k), corner)) for q, k, v in parts])


@pytest.mark.parametrize(("version", "corner"), [("2.0.9", "top left"), ("2.1.0", "bottom right")])
def test_the_causal_corner_follows_the_version(version, corner, play, backend):
    play(f"flash-attn=={version}")
    assert offroad.resolve("flash_attn.__version__") == version
    qkv, layout = packed()
    close(interface("flash_attn_varlen_func")(*qkv, *layout, 0.0, None, True), each(*qkv, corner))
    close(interface("flash_attn_unpadded_func")(*qkv, *layout, 0.0, causal=True), each(*qkv, "top left"))
    for queries, keys in ((3, 7), (7, 3)):
        q, (k, v) = torch.randn(2, queries, 2, 8), torch.randn(2, 2, keys, 2, 8)
        close(
            interface("flash_attn_func")(q, k, v, causal=True),
            attend(q, k, v, visible(queries, keys, corner)),
        )


# From those releases' source.
@pytest.mark.parametrize(
    ("version", "name", "tail"),
    [
        ("2.0.9", "flash_attn_func", "causal return_attn_probs"),
        ("2.3.6", "_flash_attn_backward", "causal window_size rng_state"),
        (
            "2.3.6",
            "flash_attn_with_kvcache",
            "cache_batch_idx softmax_scale causal window_size rotary_interleaved num_splits",
        ),
        (
            "2.4.2",
            "flash_attn_varlen_func",
            "causal window_size alibi_slopes deterministic return_attn_probs",
        ),
        ("2.5.9", "_flash_attn_varlen_forward", "causal window_size alibi_slopes return_softmax block_table"),
        ("2.6.3", "_flash_attn_forward", "causal window_size softcap alibi_slopes return_softmax"),
        (
            "2.6.3",
            "_flash_attn_varlen_forward",
            "alibi_slopes return_softmax block_table leftpad_k seqused_k",
        ),
        ("1.0.9", "flash_attn_func", "qkv cu_seqlens dropout_p max_s softmax_scale causal return_attn_probs"),
    ],
)
def test_parameters(version, name, tail, play):
    play(f"flash-attn=={version}")
    assert " ".join(inspect.signature(interface(name)).parameters).endswith(tail)
    assert pickle.loads(pickle.dumps(interface(name))) is interface(name)


def test_older_results(play):
    qkv, layout = packed()
    newest = interface("flash_attn_varlen_func")(*qkv, *layout, return_attn_probs=True)[1]
    play("flash-attn==2.5.9")
    results = interface("_flash_attn_varlen_forward")(
        *qkv, *layout, 0.0, None, False, (-1, -1), None, False, None
    )
    assert len(results) == 8 and results[5].shape == (3, 2, 5)
    assert torch.equal(results[5][1, :, :2], newest[:, 5:7])
    with pytest.raises(TypeError, match=r"in flash-attn 2\.5\.9"):
        interface("flash_attn_func")(*qkv, *[None] * 8)
    play("flash-attn==1.0.9")
    with pytest.raises(LookupError):
        interface("flash_attn_varlen_func")


def test_the_number_of_results_follows_the_version_or_the_caller(play):
    unpad, x, mask = (
        offroad.resolve("flash_attn.bert_padding.unpad_input"),
        torch.ones(1, 2, 3),
        torch.ones(1, 2),
    )
    third, (qkv, layout) = offroad.resolve("flash_attn_interface.flash_attn_varlen_func"), packed()
    want = third(*qkv, *layout)
    assert len(unpad(x, mask)) == 5 and want.shape == (10, 2, 8)
    _, _, _, longest = unpad(x, mask)
    out, lse = third(*qkv, *layout)
    first = third(*qkv, *layout)[0].unflatten(0, (1, 10))[0]
    assert longest == 2 and torch.equal(out, want) and torch.equal(first, want) and lse.shape == (2, 10)
    assert third(*qkv, *layout)[1].shape == (2, 8)
    dense = offroad.resolve("flash_attn_interface.flash_attn_func")
    sequence = dense(*(x[None] for x in qkv))[0]
    assert sequence.shape == (10, 2, 8)

    play("flash-attn==2.6.3,flash-attn-3==3.0.0b1")
    assert len(unpad(x, mask)) == 4
    assert isinstance(third(*qkv, *layout), tuple) and isinstance(dense(*(x[None] for x in qkv)), tuple)


def test_a_call_that_makes_sense_for_one_tensor_gets_one():
    dense, varlen = (
        offroad.resolve(f"flash_attn_interface.flash_attn{kind}_func") for kind in ("", "_varlen")
    )
    (qkv, layout), (q, k, v) = packed(), torch.randn(3, 2, 4, 2, 8)
    with pytest.warns(RuntimeWarning, match="--as flash-attn-3"):
        guided, unguided = dense(q, k, v)
    close(torch.stack([guided, unguided]), attend(q, k, v))
    with pytest.warns(RuntimeWarning, match="--as flash-attn-3"):
        token = varlen(*qkv, *layout)[0]
    close(token, attend(qkv[0][:5], qkv[1][:3], qkv[2][:3])[0])
    first, second = list(map(dense, q[:, None], k[:, None], v[:, None]))
    close(torch.cat([first, second]), attend(q, k, v))


def test_the_extension_takes_each_release_s_arguments():
    def call(name, *args):
        return offroad.resolve(f"flash_attn_2_cuda.{name}")(*args)

    q, k, v = torch.randn(3, 2, 6, 2, 8)
    want, out = attend(q, k, v, visible(6, 6, window=3), scale=0.3), torch.empty_like(q)
    for args, count in (
        ((out, 0.0, 0.3, True, 2, -1, False, None), 8),
        ((out, None, 0.0, 0.3, True, 2, -1, False, None), 8),
        ((out, None, 0.0, 0.3, True, 2, -1, 0.0, False, None), 4),
    ):
        out.zero_()
        assert len(call("fwd", q, k, v, *args)) == count
        close(out, want)
    _, _, _, _, _, lse, _, _ = offroad.resolve("flash_attn_2_cuda.fwd")(
        q, k, v, *args
    )  # as 2.6's wrapper does
    grads = call(
        "bwd", v, q, k, v, out, lse, None, None, None, None, 0.0, 0.3, True, 2, -1, 0.0, False, None, None
    )
    close(
        grads[0],
        torch.func.vjp(lambda q: attend(q, k, v, visible(6, 6, window=3), scale=0.3), q)[1](v.double())[0],
    )

    cache, lengths = k.clone(), torch.tensor([5, 5], dtype=torch.int32)
    step = q[:, 5:], cache.index_fill_(1, torch.tensor(5), 0), v, k[:, 5:], v[:, 5:].clone(), lengths
    close(call("fwd_kvcache", *step, *[None] * 7, 0.3, True, 2, -1, 0.0, False, 0)[0], want[:, 5:])

    qkv, (*edges, longest_q, longest_k) = packed()
    for optional, softcap in ((1, ()), (2, ()), (3, ()), (3, (0.0,)), (4, (0.0,))):
        rest = *[None] * optional, longest_q, longest_k, 0.0, None, False, True, -1, -1, *softcap, False, None
        close(call("varlen_fwd", *qkv, None, *edges, *rest)[0], each(*qkv, "bottom right"))
    with pytest.raises(TypeError, match="never 3"):
        call("fwd", q, k, v)


def test_flash_attention_4(backend):
    dense, varlen = (offroad.resolve(f"flash_attn.cute.flash_attn{kind}_func") for kind in ("", "_varlen"))
    (q, k, v), sink = torch.randn(3, 2, 6, 2, 8), torch.randn(2)
    out, lse = dense(q, k, v, None, None, 0.3, True, (2, None), num_splits=4)
    assert lse is None
    close(out, attend(q, k, v, visible(6, 6, window=3), scale=0.3))
    out, lse = dense(q, k, v, softmax_scale=1.0, learnable_sink=sink, return_lse=True)
    keys_only = torch.einsum("bqhd,bkhd->bhqk", q.double(), k.double()).logsumexp(-1)
    total = keys_only.logaddexp(sink.double()[:, None])
    close(lse, total)
    close(out, attend(q, k, v, scale=1.0) * (keys_only - total).exp().mT[..., None])

    pages = torch.tensor([[2, 3], [0, 1]], dtype=torch.int32)
    cache = (x.flip(0).reshape(4, 3, 2, 8) for x in (k, v))
    out, _ = varlen(q, *cache, page_table=pages, seqused_k=torch.tensor([5, 5], dtype=torch.int32))
    close(out, attend(q, k[:, :5], v[:, :5]))
    qkv, (edges_q, edges_k, *_) = packed()
    close(varlen(*qkv, None, edges_q, edges_k, causal=True)[0], each(*qkv, "bottom right"))
    with pytest.raises(NotImplementedError, match="mask_mod"):
        dense(q, k, v, mask_mod=max)
    with pytest.raises(TypeError, match="dropout_p"):
        dense(q, k, v, dropout_p=0.1)


def test_version_1_layer():
    layer, x = (
        randomise(offroad.resolve("flash_attn.flash_attention.FlashMHA")(32, 4, causal=True)),
        torch.randn(2, 5, 32),
    )
    close(layer(x)[0], mha(layer, x, 4, keep=visible(5, 5)))
    out, _ = layer(x, torch.arange(5) >= torch.tensor([[0], [2]]))
    close(out[1, 2:], mha(layer, x[1, 2:], 4, keep=visible(3, 3)))
    close(out[1, 0], layer.out_proj.bias)


def test_xformers(backend, calls):
    attention = offroad.resolve("xformers.ops.memory_efficient_attention")
    blocks = offroad.resolve("xformers.ops.fmha.BlockDiagonalMask")
    qkv, _ = packed()
    mask = blocks.from_seqlens([5, 2, 3], [3, 6, 3])
    close(attention(*(x[None] for x in qkv), mask.make_causal())[0], each(*qkv, "top left"))
    later = blocks.from_seqlens([2, 3], [6, 3]).make_causal_from_bottomright()  # it needs keys enough
    got = attention(qkv[0][None, 5:], qkv[1][None, 3:], qkv[2][None, 3:], later)
    close(got[0], each(*qkv, "bottom right")[5:])
    assert set(calls()) == {("attention", backend)}

    q, (k, v), bias = torch.randn(2, 3, 2, 3, 8), torch.randn(2, 2, 5, 2, 1, 8), torch.randn(2, 2, 3, 3, 5)
    for given, added in ((None, 0), (bias, bias.flatten(1, 2))):
        got = attention(q, k.expand(-1, -1, -1, 3, -1), v.expand(-1, -1, -1, 3, -1), given, scale=0.2)
        close(got.flatten(2, 3), attend(q.flatten(2, 3), k[..., 0, :], v[..., 0, :], bias=added, scale=0.2))
    q, k, v, bias = q[:, :, 0, 0], k[:, :, 0, 0], v[:, :, 0, 0], bias[:, 0, 0]
    close(attention(q, k, v, bias), attend(*(x[:, :, None] for x in (q, k, v)), bias=bias[:, None])[:, :, 0])

    parts = [torch.randn(2, 3, 8), torch.randn(1, 4, 8)]
    together, x = blocks.from_tensor_list(parts)
    for got, part in zip(together.split(attention(x, x, x, together)), parts, strict=True):
        close(got, attention(part, part, part))
    for bad, words in ((bias > 0, "float tensor"), (bias[0], "must have shape"), (mask, "batch of 1")):
        with pytest.raises(ValueError, match=words):
            attention(q, k, v, bad)


@pytest.mark.parametrize(
    ("name", "layout"),
    [("xformers.ops.memory_efficient_attention", ()), ("sageattention.sageattn", ("NHD",))],
)
def test_mixed_dtypes_work_under_autocast_as_in_sdpa(name, layout):
    q, k, v = torch.randn(3, 1, 4, 2, 8).bfloat16()
    with torch.autocast("cpu"):
        got = offroad.resolve(name)(q.float(), k.float(), v, *layout)
    torch.testing.assert_close(got.double(), attend(q, k, v), atol=2e-2, rtol=2e-2)
    with pytest.raises(ValueError, match="dtype"):
        offroad.resolve(name)(q.float(), k.float(), v, *layout)


def test_xformers_helpers():
    layer, x = offroad.resolve("xformers.ops.SwiGLU")(8, 6), torch.randn(3, 2, 8)
    gate, value = linear(layer.w12, x).chunk(2, -1)
    close(layer(x), linear(layer.w3, gate * gate.sigmoid() * value))
    target = torch.zeros(4, 2, 8)
    offroad.resolve("xformers.ops.scaled_index_add")(target, torch.tensor([3, 0, 1]), x, x[0, 0], 2)
    close(target[3], 2 * x[0] * x[0, 0])


def test_sageattention(play):
    sage, q, (k, v) = (
        offroad.resolve("sageattention.sageattn"),
        torch.randn(2, 6, 4, 8),
        torch.randn(2, 2, 6, 2, 8),
    )
    heads_first, before = [x.transpose(1, 2) for x in (q, k, v)], k.clone()
    close(sage(*heads_first, is_causal=True).transpose(1, 2), attend(q, k, v, visible(6, 6)))
    close(sage(q, k, v, "NHD", False, 0.2, True), attend(q, k, v, scale=0.2))
    mask = (torch.rand(2, 1, 6, 6) < 0.5) | torch.eye(6).bool()
    close(sage(q, k, v, "NHD", attn_mask=mask, is_causal=True), attend(q, k, v, mask & visible(6, 6)))
    assert torch.equal(k, before)
    qkv, layout = packed()
    close(offroad.resolve("sageattention.sageattn_varlen")(*qkv, *layout, True), each(*qkv, "top left"))
    varlen = offroad.resolve("sageattention.sageattn_varlen")
    close(varlen(*qkv, *layout, True, scale=1.0), each(qkv[0] * 8**0.5, *qkv[1:], "top left"))
    play("sageattention==2.2.0")
    _, lse = sage(q, k, v, "NHD", False, 1.0, True)
    close(lse, torch.einsum("bqhd,bkhd->bhqk", q, k.repeat_interleave(2, 2)).logsumexp(-1))


def test_sageattn_refuses_a_causal_keyword_that_upstream_drops():
    with pytest.raises(ValueError, match="pass is_causal"):
        offroad.resolve("sageattention.sageattn")(*torch.ones(3, 1, 1, 2, 8), causal=True)
