"""Tensors whose memory is not what their shape suggests give the right answer, or an error."""

import pytest
import torch
from torch.testing import assert_close

from offroad.ops.attention import attention
from offroad.ops.conv1d import conv1d
from offroad.ops.delta_rule import delta_rule
from offroad.ops.linear import linear
from offroad.ops.norm import norm

CALLS = {
    "linear": lambda x: linear(x, torch.ones(64, 64)),
    "norm": lambda x: norm(x, torch.ones(64))[0],
    "conv1d": lambda x: conv1d(x[None], torch.ones(1, 4))[0],
    "attention": lambda x: attention(*[x[None, None]] * 3)[0],
}


@pytest.mark.kernel
@pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)
def test_a_negated_view_and_a_freed_storage(call):
    base = torch.randn(2, 64)
    x = base[1:]
    assert_close(call(torch._neg_view(x)), call(-x))
    base.untyped_storage().resize_(0)
    with pytest.raises(RuntimeError, match=r"has been freed|storage of size 0"):
        call(x)


def test_a_size_that_overflows():
    with pytest.raises(RuntimeError, match=r"overflow|allocate"):
        linear(torch.ones(1, 1).expand(2**55, 64), torch.ones(64, 64))


@pytest.mark.kernel
def test_an_input_that_partly_overlaps_what_is_written():
    buffer, weight = torch.randn(2, 32, 21), torch.randn(32, 4)
    want = conv1d(buffer[..., :20].clone(), weight)[0]
    assert_close(conv1d(buffer[..., :20], weight, out=buffer[..., 1:])[0], want)

    q, (k, v) = torch.randn(1, 4, 2, 16), torch.randn(2, 1, 8, 2, 16)
    want = attention(q, k.clone(), v.clone(), k_new=k[:, :4], v_new=v[:, :4], seqlens_k=2)[0]
    assert_close(attention(q, k, v, k_new=k[:, :4], v_new=v[:, :4], seqlens_k=2)[0], want)


def test_queries_and_new_values_inside_the_cache_of_keys(backend):
    k, v = torch.randn(2, 1, 8, 2, 16)
    q, new = k[:, 3:7], {"k_new": torch.randn(1, 4, 2, 16), "v_new": k[:, :4], "seqlens_k": 2}
    want = attention(q, k.clone(), v.clone(), **new)[0]
    assert_close(attention(q, k, v, **new)[0], want)


def test_a_state_that_is_only_read_and_lies_in_out(backend):
    (q, k, v), memory = torch.randn(3, 2, 16, 1, 16), torch.randn(3, 16, 1, 16)
    state, out = memory[:2].transpose(1, 2), memory[1:]
    want = delta_rule(q, k, v, state=state.clone(), l2norm=True)[0]
    assert_close(delta_rule(q, k, v, state=state, l2norm=True, out=out)[0], want)
