"""conv1d and the delta rule over whole sequences: splits, long inputs and real sizes."""

import random
from itertools import pairwise

import pytest
import torch
from support.ops import assert_right, ints
from torch.testing import assert_close

from offroad.ops.conv1d import call as conv_call
from offroad.ops.conv1d import conv1d
from offroad.ops.delta_rule import call as delta_call
from offroad.ops.delta_rule import delta_rule, reference


def inputs(tokens, heads=2, dim=32, decay=0.3, rows=1):
    q, k, v = torch.randn(3, rows, tokens, heads, dim)
    return q, k, v, -decay * torch.rand(rows, tokens, heads), torch.rand(rows, tokens, heads)


def pieces(seed, total):
    """A prefill, chunks and single steps."""
    draw, edges = random.Random(seed), [0]
    while edges[-1] < total:
        edges.append(min(total, edges[-1] + draw.choice([0, 1, 1, 1, 2, 7, 8, 64, 90])))
    return [slice(*pair) for pair in pairwise(edges)]


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("keeping", ["first", "shift", "ring"])
def test_any_split_of_a_conv(seed, keeping, backend):
    x, weight, bias = torch.randn(2, 40, 300), torch.randn(40, 4), torch.randn(40)
    want, final = conv1d(x, weight, bias, silu=True, return_state=True)
    state, outs = torch.zeros(2, 40, 3 if keeping == "first" else 5), []
    for piece in pieces(seed, 300):
        ring = ints(piece.start, piece.start) if keeping == "ring" else None
        options = {"shift": keeping == "shift", "ring_positions": ring}
        outs.append(conv1d(x[..., piece], weight, bias, silu=True, state=state, update=True, **options)[0])
    assert_close(torch.cat(outs, 2), want)
    assert torch.equal(state[..., -3:], final)  # 300 tokens leave the ring where it began


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("v_first", [False, True])
def test_any_split_of_the_delta_rule(seed, v_first, backend):
    tensors, options = inputs(300, rows=2), {"l2norm": True, "state_v_first": v_first}
    want, final = delta_rule(*tensors, return_state=True, **options)
    state = torch.zeros_like(final)
    outs = [
        delta_rule(*(x[:, piece] for x in tensors), state=state, update=True, **options)[0]
        for piece in pieces(seed, 300)
    ]
    assert_close(torch.cat(outs, 1), want)
    assert_close(state, final)


@pytest.fixture(scope="module")
def long_case():
    torch.manual_seed(0)
    q, k, v, g, beta = inputs(32768, heads=3, dim=16)
    # One head forgets at once, one almost never, and one in bursts.
    g[..., 0], g[..., 1] = -20 - 200 * torch.rand(32768), g[..., 1] * 1e-4
    g[..., 2] = torch.where(torch.rand(32768) < 0.1, -3000, g[..., 2])
    g[0, 1000, 2] = -torch.inf
    call = delta_call.Call(q, k, v, g, beta, l2norm=True, return_state=True)
    return call, reference.run(call)


def test_long_sequences_with_strong_decay(long_case, backend):
    call, want = long_case
    got = delta_rule(*call[:5], l2norm=True, return_state=True)
    assert_close(got, tuple(x.float() for x in want))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(("rows", "tokens", "heads"), [(1, 1, 16), (20, 1, 4), (1, 100, 1), (2, 37, 3)])
@pytest.mark.parametrize("v_first", [False, True])
def test_delta_rule_at_real_size_on_many_threads(rows, tokens, heads, dtype, v_first, isa, monkeypatch):
    monkeypatch.setattr("offroad.ops._extension.get_num_threads", lambda: 5)
    tensors = [x.to(dtype) for x in inputs(tokens, heads, 128, rows=rows)]
    state = torch.randn(rows, heads, 128, 128).to(dtype)
    assert_right(
        "delta_rule", delta_call.Call(*tensors, state=state, l2norm=True, state_v_first=v_first, update=True)
    )


@pytest.mark.parametrize("in_place", [False, True])
def test_conv_at_real_size_on_many_threads(in_place, isa, monkeypatch):
    monkeypatch.setattr("offroad.ops._extension.get_num_threads", lambda: 5)
    x, weight, state = torch.randn(420, 1100), torch.randn(1100, 4), torch.randn(3, 3, 1100).mT
    call = conv_call.Call(x, weight, state=state, cu_seqlens=ints(0, 400, 401, 420), silu=True, update=True)
    assert_right("conv1d", call)
    want, _ = conv1d(x, weight, state=state, cu_seqlens=call.cu_seqlens)
    got, _ = conv1d(x, weight, state=state, cu_seqlens=call.cu_seqlens, out=x if in_place else None)
    assert torch.equal(got, want) and (got is x) == in_place


def test_nan_stays_in_its_sequence(backend):
    q, k, v, g, beta = inputs(100)
    v[0, 20] = k[0, 21] = torch.nan
    out, final = delta_rule(q, k, v, g, beta, l2norm=True, cu_seqlens=ints(0, 10, 30, 100), return_state=True)
    assert out[0, :10].isfinite().all() and out[0, 30:].isfinite().all() and final[[0, 2]].isfinite().all()


def test_a_result_written_in_place_has_no_stale_gradient(backend):
    x = torch.randn(2, 8, requires_grad=True) * 2
    out, _ = conv1d(x, torch.randn(8, 4), out=x)
    with pytest.raises(RuntimeError, match="no gradient"):
        out.sum().backward()


def test_silu_of_any_value(backend):
    edges = [0, 1e-30, 1, 20, 87, 88.3, 88.8, 89.5, 200, 1e38, torch.inf, torch.nan]
    x = torch.cat([torch.tensor(edges), torch.linspace(0, 100, 52)])
    x = torch.cat([x, -x])[None]
    got = conv1d(x, torch.tensor([0.0, 0, 0, 1]).repeat(128, 1), silu=True)[0]
    assert_close(got, torch.nn.functional.silu(x.double()).float(), atol=1e-30, rtol=2e-5, equal_nan=True)


@pytest.mark.parametrize("tokens", range(2, 17))
def test_a_last_chunk_of_any_length(tokens, isa):
    state = torch.randn(2, 3, 48, 48)
    call = delta_call.Call(*inputs(tokens, 3, 48, rows=2), state=state, l2norm=True, return_state=True)
    assert_right("delta_rule", call)


def test_a_lone_token_has_the_same_bits_on_any_number_of_threads(isa):
    (q, k), v, state = torch.randn(2, 1, 65, 1, 128), torch.randn(1, 65, 1, 72), torch.randn(2, 1, 72, 128)
    options = {"l2norm": True, "cu_seqlens": ints(0, 1, 65), "state_v_first": True, "update": True}
    before, results = torch.get_num_threads(), []
    try:
        for threads in (1, 2):
            torch.set_num_threads(threads)
            results.append(delta_rule(q, k, v, state=state.clone(), **options)[0])
    finally:
        torch.set_num_threads(before)
    assert torch.equal(*results)
