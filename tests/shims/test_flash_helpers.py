"""bert_padding and the rotary layer."""

import pytest
import torch
from support.ops import ints
from torch.testing import assert_close

from offroad import resolve


def padding(name):
    return resolve(f"flash_attn.bert_padding.{name}")


def rotary(name):
    return resolve(f"flash_attn.layers.rotary.{name}")


def turned(x, positions, base=10000.0, gain=1.0):
    """Rotation of (batch, tokens, heads, 8) as complex multiplication, pairing t with t + 4."""
    angles = positions[..., None, None] * base ** (-torch.arange(4) / 4)
    product = torch.complex(x[..., :4], x[..., 4:]) * torch.polar(torch.ones(()), angles) * gain
    return torch.cat([product.real, product.imag], -1)


def tables(positions=12):
    angles = torch.arange(positions)[:, None] * 10000.0 ** (-torch.arange(4) / 4)
    return angles.cos(), angles.sin()


def test_unpad_and_pad():
    x = torch.randn(2, 4, 3, requires_grad=True)
    mask, unused = torch.tensor([[0, 1, 1, 0], [1, 1, 1, 0]]), torch.tensor([[0, 0, 0, 0], [0, 0, 0, 1]])
    rows, indices, edges, longest, used = padding("unpad_input")(x, mask, unused)
    assert_close((indices, edges, used), (torch.tensor([1, 2, 4, 5, 6, 7]), ints(0, 2, 6), ints(2, 3)))
    assert longest == 4 and type(longest) is int
    padded = padding("pad_input")(rows, indices, 2, 4)
    assert torch.equal(padded, x * (mask + unused)[..., None])
    assert torch.equal(torch.autograd.grad(padded.sum(), x)[0][..., 0], (mask + unused).float())
    assert torch.equal(padding("index_first_axis")(x.flatten(0, 1), indices), rows)
    assert padding("rearrange")(x, "b s d -> (b s) d").shape == (8, 3)


def test_unpad_concatenated_sequences():
    lengths = torch.tensor([[2, 1, 0, 0], [4, 0, 0, 0]])
    _, indices, edges, longest = padding("unpad_input_for_concatenated_sequences")(
        torch.randn(2, 4, 3), lengths
    )
    assert (indices.tolist(), edges.tolist(), longest) == ([0, 1, 2, 4, 5, 6, 7], [0, 2, 3, 7], 4)


def test_rotary_functions():
    x, (cos, sin) = torch.randn(2, 5, 3, 8), tables()
    want = turned(x, torch.arange(5) + 2)
    assert_close(rotary("apply_rotary_emb")(x, cos, sin, seqlen_offsets=2), want)
    assert_close(rotary("apply_rotary_emb_torch")(x, cos[2:7], sin[2:7]), want)
    assert_close(resolve("flash_attn.ops.triton.rotary.apply_rotary")(want, cos, sin, 2, conjugate=True), x)
    for interleaved in (False, True):
        quarter = rotary("apply_rotary_emb_torch")(x, torch.zeros(5, 4), torch.ones(5, 4), interleaved)
        assert_close(rotary("rotate_half")(x, interleaved), quarter)
    assert rotary("apply_rotary_emb")(x, cos, sin, inplace=True, seqlen_offsets=2) is x
    assert_close(x, want)


@pytest.mark.parametrize("source", ["leaf", "split", "plain"])
def test_in_place_rotation_with_gradients_on(source):
    leaf, weights = torch.randn(2, 5, 2, 8, requires_grad=True), torch.randn(2, 5, 2, 8)
    want = turned(leaf.clone(), torch.arange(5))
    (wanted,) = torch.autograd.grad((want * weights).sum(), leaf)
    x = {"leaf": leaf, "split": torch.stack([leaf, leaf]).unbind()[0], "plain": leaf * 1}[source]
    out = rotary("apply_rotary_emb")(x, *tables(), inplace=True)
    assert_close((x, out), (want, want))
    assert_close(torch.autograd.grad((out * weights).sum(), leaf)[0], wanted)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"seqlen_offsets": 8}, "cos has 12 positions, but x needs 13"),
        ({"seqlen_offsets": -1}, "seqlen_offsets is negative"),
        ({"seqlen_offsets": ints(0, 8)}, r"seqlen_offsets\[1\] = 8"),
        ({"seqlen_offsets": ints(0)}, "seqlen_offsets must have shape"),
    ],
)
def test_bad_rotary_input(change, message):
    x = torch.ones(2, 5, 3, 8)
    with pytest.raises(ValueError, match=message):
        rotary("apply_rotary_emb")(x, *tables(), inplace=True, **change)
    assert (x == 1).all()


def test_layer_rotates_each_packing_in_place():
    layer, qkv = rotary("RotaryEmbedding")(8, base=100), torch.randn(2, 5, 3, 2, 8)
    positions = torch.arange(5) + torch.tensor([[3], [0]])
    q, k, v = turned(qkv[:, :, 0], positions, 100), turned(qkv[:, :, 1], positions, 100), qkv[:, :, 2].clone()
    where = {"seqlen_offset": ints(3, 0), "max_seqlen": 8}
    assert_close(layer(qkv.flatten(2, 3).clone(), num_heads_q=2, **where), torch.cat([q, k, v], 2))
    assert_close(layer(qkv[:, :, 0].clone(), qkv[:, :, 1:].clone(), **where), (q, torch.stack([k, v], 2)))
    assert layer(qkv, **where) is qkv
    assert_close(qkv, torch.stack([q, k, v], 2))
    assert layer.state_dict() == {} and layer._cos_cached.shape == (8, 4)


def test_layer_xpos():
    qkv, positions = torch.randn(1, 6, 3, 2, 8), torch.arange(6)
    gain = ((2 * torch.arange(4) + 3.2) / 11.2) ** ((positions - 3) / 16)[:, None, None]
    want = [
        turned(qkv[:, :, 0], positions, gain=gain),
        turned(qkv[:, :, 1], positions, gain=1 / gain),
        qkv[:, :, 2],
    ]
    assert_close(rotary("RotaryEmbedding")(8, scale_base=16)(qkv.clone()), torch.stack(want, 2))


def test_layer_cast_to_half_keeps_exact_angles():
    layer = rotary("RotaryEmbedding")(8).bfloat16()
    layer._update_cos_sin_cache(3000, torch.device("cpu"), torch.float32)
    assert_close(layer._cos_cached, tables(3000)[0], atol=1e-3, rtol=0)
