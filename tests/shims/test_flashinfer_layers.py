"""FlashInfer's norms, activations, rotary embedding, cache writes and packed bits."""

import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from support.ops import ints
from support.oracles import close, rms, rotate

from offroad.base.errors import InputError
from offroad.shims import flashinfer
from offroad.shims._trials import trials_of


@pytest.mark.parametrize(("prefix", "more"), [("", 0), ("gemma_", 1)])
def test_norms_write_views_in_place(prefix, more, backend):
    fused, weight = torch.randn(5, 3, 2, 32).half(), torch.nn.Parameter(torch.randn(32).half(), False)
    before, x, residual = fused.double(), fused[:, 0], fused[:, 1]
    plain = getattr(flashinfer, prefix + "rmsnorm")
    close(plain(x, weight, 0.1), rms(x, weight.double() + more, 0.1), 1e-3)
    getattr(flashinfer, prefix + "fused_add_rmsnorm")(x, residual, weight, 0.1)
    total = before[:, 0] + before[:, 1]
    assert torch.equal(residual, total.half()) and torch.equal(fused[:, 2], before[:, 2].half())
    close(x, rms(total, weight.double() + more, 0.1), 1e-3)
    want = plain(x, weight)
    assert plain(x, weight, out=x) is x and torch.equal(x, want)


def test_layer_norm_and_scaled_results():
    x, residual, weight, bias = torch.randn(5, 32), torch.randn(5, 32), torch.randn(32), torch.randn(32)
    layer = F.layer_norm(x.double(), [32], weight.double(), bias.double(), 0.1)
    close(flashinfer.layernorm(x, weight, bias, 0.1), layer)
    close(flashinfer.fused_rmsnorm_silu(x, weight, 0.1), F.silu(rms(x, weight, 0.1)))
    out, total = torch.empty(3, 5, 32, dtype=torch.float8_e4m3fn), x + residual
    flashinfer.rmsnorm_quant(out[0], x, weight, 0.004, 0.1)
    flashinfer.layernorm_quant(out[1], x, weight, bias, torch.tensor([0.004]), 0.1)
    flashinfer.fused_add_rmsnorm_quant(out[2], x, residual, weight, 0.004, 0.1)
    want = torch.stack([rms(x, weight, 0.1), layer, rms(total, weight, 0.1)]) / 0.004
    assert want.abs().max() > 448 and torch.equal(residual, total)
    torch.testing.assert_close(out.double(), want.clamp(-448, 448), rtol=2**-4, atol=2**-9)


@pytest.mark.parametrize(
    ("name", "activation"),
    [("silu", F.silu), ("gelu", F.gelu), ("gelu_tanh", lambda x: F.gelu(x, approximate="tanh"))],
)
def test_activations(name, activation):
    gated, x, out = getattr(flashinfer, f"{name}_and_mul"), torch.randn(2, 5, 16), torch.empty(2, 5, 8)
    assert gated(x, out) is out and gated(x.half()).dtype == torch.half
    close(out, activation(x[..., :8].double()) * x[..., 8:], 1e-6)


def at(positions, x, dim, **options):
    """The oracle turns token i to position i."""
    spread = x.new_zeros(len(x), 64, *x.shape[1:])
    spread[range(len(x)), positions] = x
    return rotate(spread, dim, **options)[range(len(x)), positions]


@pytest.mark.parametrize("interleave", [False, True])
def test_each_form_of_rotary(interleave):
    fused, positions = torch.randn(6, 7, 16), ints(5, 6, 40, 41, 42, 0)
    tensors = fused[:, :4], fused[:, 4:6]
    want = at(positions, fused[:, :6], 8, base=50.0, interleaved=interleave, stretch=2)
    angles = torch.arange(64)[:, None] / 2 * 50 ** -(torch.arange(4) / 4)
    table = torch.cat([angles.cos(), angles.sin()], 1)
    options = 8, interleave, 2, 50
    for name, arguments in {
        "apply_rope": lambda q, k: (q, k, ints(0, 2, 2, 5), ints(5, 9, 40), *options),
        "apply_rope_pos_ids": lambda q, k: (q, k, positions.long(), *options),
        "apply_rope_with_cos_sin_cache": lambda q, k: (positions, q.flatten(1), k, 16, table, not interleave),
    }.items():
        q, k = getattr(flashinfer, name)(*arguments(*tensors))
        close(torch.cat([q.view(6, 4, 16), k], 1), want)
        copy = fused.clone()
        assert getattr(flashinfer, f"{name}_inplace")(*arguments(copy[:, :4], copy[:, 4:6])) is None
        close(copy, torch.cat([want, fused[:, 6:]], 1))


def test_llama_31_has_transformers_frequencies():
    from transformers import LlamaConfig
    from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

    bands = {"low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 8192}
    parameters = {"rope_type": "llama3", "rope_theta": 5e5, "factor": 8.0, **bands}
    config = LlamaConfig(head_dim=64, max_position_embeddings=1 << 17, rope_parameters=parameters)
    angles = torch.arange(300, 303)[:, None, None] * ROPE_INIT_FUNCTIONS["llama3"](config)[0]
    x, want = F.pad(torch.ones(3, 1, 32), (0, 32)), torch.cat([angles.cos(), angles.sin()], -1)
    for name, where in (("", (ints(0, 3), ints(300))), ("_pos_ids", (ints(300, 301, 302),))):
        q, k = x.clone(), x.clone()
        getattr(flashinfer, f"apply_llama31_rope{name}_inplace")(q, k, *where)
        for got in (q, k, *getattr(flashinfer, f"apply_llama31_rope{name}")(x, x, *where)):
            close(got, want, 1e-4)


PAGES = ints(5, 2, 0, 4), ints(0, 2, 2, 4), ints(3, 0, 1)


@pytest.mark.parametrize("dtype", [torch.half, torch.float8_e4m3fn])
@pytest.mark.parametrize("layout", ["NHD", "HND", "latent"])
def test_appending(layout, dtype):
    lengths = flashinfer.get_seq_lens(*PAGES[1:], 4)
    where = flashinfer.get_batch_indices_positions(ints(0, 4, 4, 6), lengths, 7)
    assert lengths.tolist() == [7, 0, 5] and {x.dtype for x in where} == {torch.int32}
    assert [x.tolist() for x in where] == [[0, 0, 0, 0, 2, 2, -1], [3, 4, 5, 6, 3, 4, 0]]
    cache, new = torch.randn(6, 2, 4, 3, 8).to(dtype), torch.randn(7, 2, 3, 8).to(dtype)
    want = cache.float()
    want[[5, 2, 2, 2, 0, 4], :, [3, 0, 1, 2, 3, 0]] = new[:6].float()
    if layout == "latent":
        flashinfer.append_paged_mla_kv_cache(
            *new.flatten(2).unbind(1), *where, *cache.flatten(3).unbind(1), *PAGES
        )
    else:
        given = cache if layout == "NHD" else cache.transpose(2, 3).unbind(1)
        flashinfer.append_paged_kv_cache(*new.unbind(1), *where, given, *PAGES, layout)
    assert torch.equal(cache.float(), want)


@pytest.mark.parametrize(
    ("sequence", "position", "fault"),
    [
        (3, 0, "batch_indices"),
        (-2, 0, "batch_indices"),
        (0, 8, "positions"),
        (1, 0, "positions"),
        (2, -1, "positions"),
        (0, 1, "kv_indices"),
    ],
)
def test_a_bad_append_writes_nothing(sequence, position, fault):
    cache, new = torch.zeros(5, 2, 4, 1, 8), torch.ones(2, 1, 8)
    with pytest.raises(InputError, match=fault):
        flashinfer.append_paged_kv_cache(new, new, ints(2, sequence), ints(0, position), cache, *PAGES)
    assert not cache.any()


@pytest.mark.parametrize("order", ["big", "little"])
def test_packing_bits(order):
    x = torch.rand(37) < 0.5
    assert flashinfer.packbits(x, order).tolist() == np.packbits(x.numpy(), bitorder=order).tolist()
    packed, edges = flashinfer.segment_packbits(x, ints(0, 3, 3, 19, 37), order)
    parts = [np.packbits(part.numpy(), bitorder=order) for part in x.split([3, 0, 16, 18])]
    assert packed.tolist() == np.concatenate(parts).tolist() and edges.tolist() == [0, 1, 1, 3, 6]


@pytest.mark.parametrize(
    ("call", "fault"),
    [
        (lambda x: flashinfer.silu_and_mul(x[..., :3]), "even size"),
        (lambda x: flashinfer.rmsnorm(x, x[0, 0, :3]), "weight must have shape"),
        (lambda x: flashinfer.fused_add_rmsnorm(x[:1].expand_as(x), x, x[0, 0].clone()), "expanded"),
        (lambda x: flashinfer.apply_rope_pos_ids_inplace(x, x, ints(1, 2), 10), "rotary_dim"),
        (lambda x: flashinfer.apply_rope_inplace(x, x, ints(0, 3), ints(1)), "indptr must rise"),
        (
            lambda x: flashinfer.apply_rope_with_cos_sin_cache_inplace(ints(1, -1), x, x, 8, x[0]),
            "positions must",
        ),
        (
            lambda x: flashinfer.apply_rope_with_cos_sin_cache_inplace(ints(1, 1), x, x[:1], 8, x[0]),
            "key must",
        ),
    ],
)
def test_bad_input_changes_nothing(call, fault):
    x = torch.full((2, 3, 8), math.pi)
    with pytest.raises(InputError, match=fault):
        call(x)
    assert (x == math.pi).all()


def test_each_trial_is_a_valid_call():
    from offroad import resolve
    from offroad.ops._selfcheck import Draws

    for module, recipes in trials_of("flashinfer").recipes.items():
        for name, recipe in recipes.items():
            draw = Draws(0)
            draw.plain = True
            leading, named = recipe(draw, torch.half, 64)
            assert resolve(f"{module}.{name}")(*leading, **named)[0].isfinite().all()


def test_a_diffusion_transformers_norms():
    (x, residual, gate, scale, shift), (a, b, c) = torch.randn(5, 2, 3, 16), torch.randn(3, 16)
    gated, biases = residual + x * (gate + a), {"scale_bias": b, "shift_bias": c[None]}

    def modulated(total):
        return total, F.layer_norm(total, [16], eps=0.1) * (1 + scale + b) + shift + c

    for name, arguments, options, want in (
        (
            "gate_residual_layernorm_gamma_beta",
            (residual, gate, b, c),
            {"gate_bias": a},
            (gated, F.layer_norm(gated, [16], b, c, 0.1)),
        ),
        (
            "gate_residual_layernorm_scale_shift",
            (residual, gate, scale, shift),
            {"gate_bias": a, **biases},
            modulated(gated),
        ),
        (
            "residual_layernorm_scale_shift",
            (scale, shift),
            {"residual": residual, **biases},
            modulated(x + residual),
        ),
        ("residual_layernorm_scale_shift", (scale, shift), biases, modulated(x)),
    ):
        out = torch.empty_like(x)
        got = getattr(flashinfer, f"fused_dit_{name}")(x, *arguments, epsilon=0.1, norm_out=out, **options)
        assert got[1] is out
        close(torch.stack(got), torch.stack(want))
