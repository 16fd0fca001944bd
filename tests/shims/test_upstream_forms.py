"""Calls that upstream's own layers and tests make."""

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

import offroad


def test_a_left_padded_row_is_rotated_from_position_0():
    rotary = offroad.resolve("fla.modules.RotaryEmbedding")(16)
    q, k = torch.randn(2, 2, 6, 2, 16)
    got = rotary(q, k, seqlen_offset=torch.tensor([0, -2]), max_seqlen=6)
    for padded, alone in zip(got, rotary(q[1:, 2:], k[1:, 2:]), strict=True):
        assert_close(padded[1:, 2:], alone)
        assert not padded[1, :2].any()


@pytest.mark.parametrize("inplace", [False, True])
@pytest.mark.parametrize("offsets", [-2, torch.tensor([-2, -2])], ids=["int", "tensor"])
@pytest.mark.parametrize("edges", [None, torch.tensor([0, 5, 10])], ids=["batch", "packed"])
def test_fla_clears_the_padding_unless_it_rotates_in_place(edges, offsets, inplace):
    rotate = offroad.resolve("fla.modules.rotary.rotary_embedding")
    x, angles = torch.randn(2, 5, 2, 16), torch.randn(5, 6)
    want = torch.cat([x[:, :2], rotate(x[:, 2:], angles.cos(), angles.sin())], 1)
    want[:, :2, :, :12] *= inplace
    given = x if edges is None else x.view(1, 10, 2, 16)
    assert_close(
        rotate(given, angles.cos(), angles.sin(), False, inplace, offsets, edges).view(x.shape), want
    )


def test_rotary_seqlens_alone_changes_nothing():
    attend = offroad.resolve("flash_attn_interface.flash_attn_with_kvcache")
    q, (k, v), lengths = torch.randn(1, 1, 2, 16), torch.randn(2, 1, 8, 2, 16), torch.tensor([5]).int()
    assert_close(
        attend(q, k, v, cache_seqlens=lengths, rotary_seqlens=lengths), attend(q, k, v, cache_seqlens=lengths)
    )


def test_the_dropout_mask_without_dropout():
    x, weight = torch.randn(3, 16), torch.rand(16)
    want = F.layer_norm(x, (16,), weight, eps=1e-5)
    fused = offroad.resolve("flash_attn.ops.layer_norm.dropout_add_layer_norm")
    out, mask = fused(x, None, weight, None, 0.0, 1e-5, return_dropout_mask=True)
    assert_close((out, mask), (want, torch.ones(3, 16, dtype=torch.uint8)))
    triton = offroad.resolve("flash_attn.ops.triton.layer_norm.layer_norm_fn")
    assert_close(
        triton(x, weight, None, eps=1e-5, prenorm=True, return_dropout_mask=True), (want, x, None, None)
    )
    with pytest.raises(NotImplementedError, match="return_dropout_mask"):
        triton(x, weight, None, dropout_p=0.1, return_dropout_mask=True)


def agree_without_our_ops(name, make):
    kernel, plain = (
        offroad.resolve(f"mamba_ssm.ops.{name}".format(end)) for end in ("_fn" * ("scan" in name), "_ref")
    )
    results = []
    for function in (kernel, plain):
        torch.manual_seed(0)
        arguments, before = make(), offroad.report()["calls"]
        results.append((function(*arguments), arguments))
    assert offroad.report()["calls"] == before
    assert_close(*results, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("shape", [(2, 4, 7), (2, 2, 4, 7), (6, 4)])
def test_the_reference_scan_is_plain_torch(shape):
    def make():
        (u, delta, z), (D, bias) = torch.randn(3, 2, 6, 7), torch.randn(2, 6)
        return u, delta, -torch.rand(6, 4), *torch.randn(2, *shape), D, z, bias, True, True

    agree_without_our_ops("selective_scan_interface.selective_scan{}", make)


def test_the_reference_mixer_is_plain_torch():
    def make():
        shapes = (2, 12, 7), (6, 1, 4), (6,), (10, 6), (6, 2), (5, 6), (5,)
        return (
            *(torch.randn(shape) / 2 for shape in shapes),
            -torch.rand(6, 4),
            None,
            None,
            *torch.randn(2, 6),
        )

    agree_without_our_ops("selective_scan_interface.mamba_inner{}", make)


@pytest.mark.parametrize(("heads", "groups"), [((), ()), ((4,), (2,))])
def test_the_reference_step_is_plain_torch(heads, groups):
    def make():
        state, (x, dt, z), (D, bias) = (
            torch.randn(3, *heads, 6, 4),
            torch.randn(3, 2, *heads, 6),
            torch.randn(2, *heads, 6),
        )
        return (
            state,
            x,
            dt,
            -torch.rand(*heads, 6, 4),
            *torch.randn(2, 2, *groups, 4),
            D,
            z,
            bias,
            True,
            torch.tensor([2, -1]),
        )

    agree_without_our_ops("triton.selective_state_update.selective_state_update{}", make)
