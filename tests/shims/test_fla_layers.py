"""fla's layers and its relatives of the delta rule, against float64."""

import pytest
import torch
from support.oracles import close, gated_deltanet, linear, randomise, recurrence, rms, rotate, unit
from torch.nn import functional

import offroad


def find(name):
    return offroad.resolve(f"fla.{name}")


@pytest.mark.parametrize("grad", [False, True])
@pytest.mark.parametrize(
    "options", [{}, {"use_short_conv": False, "use_gate": False, "allow_neg_eigval": True}]
)
def test_cached_decoding_equals_a_full_pass(options, grad):
    layer = randomise(find("layers.GatedDeltaNet")(24, 1.5, 8, 2, 4, layer_idx=1, **options))
    x, cache = torch.randn(2, 9, 24), find("models.utils.Cache")()
    with torch.set_grad_enabled(grad):
        steps = [layer(part, None, cache, True)[0] for part in x.split([1, 5, 1, 2], 1)]
        close(torch.cat(steps, 1), layer(x)[0])
    assert cache.get_seq_length(1) == 9


@torch.no_grad()
def test_packed_sequences_stay_apart(backend):
    layer, x = randomise(find("layers.GatedDeltaNet")(24, 2, 8, 2, 4)), torch.randn(9, 24)
    want = torch.cat([gated_deltanet(layer, part) for part in x.split([2, 7])])
    close(layer(x[None], cu_seqlens=torch.tensor([0, 2, 2, 9]))[0][0], want)


@pytest.mark.parametrize("width", [1, 4])
def test_short_convolution_writes_its_cache_only_in_a_step(width):
    conv, x = find("modules.ShortConvolution")(6, width, bias=True), torch.randn(2, 5, 6)
    want = functional.silu(torch.nn.Conv1d.forward(conv, x.mT)[..., :5].mT)
    with torch.no_grad():
        y, cache = conv(x[:, :2], output_final_state=True)
        before = cache.clone()
        close(conv(x[:, 2:], cache=cache)[0], want[:, 2:])
        assert torch.equal(cache, before)
        close(conv(x[:, 2:3], x[:, :1], cache=cache)[0], want[:, 2:3] + x[:, :1])
        update = find("modules.convolution.causal_conv1d_update")
        close(update(x[:, :1], None, None, conv.weight[:, 0], conv.bias, "silu")[0], want[:, :1])
    close(y, want[:, :2])
    close(cache, functional.pad(x[:, :3].mT, (width - 3, 0)))


def test_a_cache_is_cropped_whole_or_not_at_all():
    cache, keys = find("models.utils.Cache")(), torch.randn(1, 6, 2)
    cache.update(attn_state=(keys[:, :5],))
    cache.update(attn_state=(keys[:, :4],), layer_idx=1, cache_kwargs={"window_size": 4})
    cache.crop(-1)
    assert [cache.get_seq_length(layer) for layer in (0, 1)] == [4, 3]
    assert torch.equal(cache[0]["attn_state"][0], keys[:, :4])
    assert torch.equal(cache.update(attn_state=(keys[:, 3:],), layer_idx=1)["attn_state"][0], keys[:, 2:])
    assert [cache.get_mask_sizes(2, layer) for layer in (0, 1, 2)] == [(6, 0), (5, 3), (2, 0)]
    with pytest.raises(NotImplementedError, match="window"):
        cache.crop(2)
    cache.update(recurrent_state=keys, layer_idx=0, offset=0)
    cache.crop(6)
    with pytest.raises(NotImplementedError, match="recurrent"):
        cache.crop(2)
    assert cache.get_seq_length() == cache[0]["attn_state"][0].shape[1] == 4


def test_kda(backend):
    (q, k, v, g), beta, A_log, bias = (
        torch.randn(4, 1, 20, 2, 8),
        torch.randn(1, 20, 2),
        torch.randn(2),
        torch.randn(16),
    )
    raw, rate = g[0] + bias.view(2, 8), A_log.exp()[:, None]
    for bound, decay in ((None, -rate * functional.softplus(raw)), (-4.0, -4 * (rate * raw).sigmoid())):
        want, state = recurrence(unit(q[0]), unit(k[0]), v[0], decay, beta[0].sigmoid())
        for name in ("chunk_kda", "fused_recurrent_kda"):
            out, final = find(f"ops.kda.{name}")(
                q, k, v, g, beta, A_log=A_log, dt_bias=bias, lower_bound=bound, use_gate_in_kernel=True,
                use_qk_l2norm_in_kernel=True, use_beta_sigmoid_in_kernel=True, output_final_state=True, state_v_first=True,
            )  # fmt: skip
            close(out[0], want)
            close(final[0].mT, state)


@pytest.mark.parametrize("size", [1e-4, 1, 1e3])
def test_linear_attention_erases_nothing(size, backend):
    (q, k, v), g = torch.randn(3, 1, 90, 2, 8) * size, -0.1 * torch.rand(1, 90, 2, 8)
    for name, gate, decay in (
        ("chunk_gla", {"g": g}, g),
        ("chunk_simple_gla", {"g": g[..., 0]}, g[..., :1]),
        ("fused_recurrent_simple_gla", {"g_gamma": g[0, 0, :, 0]}, g[:, :1, :, :1]),
    ):
        want, state = recurrence(q[0], k[0], v[0], decay.expand_as(g)[0])
        out, final = find(f"ops.{name}")(q, k, v, **gate, output_final_state=True)
        close(out[0], want)
        close(final[0], state)


def test_delta_rule_without_a_decay():
    (q, k, v), beta = torch.randn(3, 1, 9, 2, 8), torch.rand(1, 9, 2)
    out, _ = find("ops.delta_rule.chunk_delta_rule")(q, k, v, beta, use_qk_l2norm_in_kernel=True)
    close(out[0], recurrence(unit(q[0]), unit(k[0]), v[0], torch.zeros(9, 2, 1), beta[0])[0])


def test_modules():
    x, residual = torch.randn(2, 2, 5, 16)
    norm = randomise(find("modules.RMSNorm")(16, zero_centered_weight=True))
    y, total = norm(x.bfloat16(), residual, prenorm=True)
    assert (y.dtype, total.dtype) == (torch.bfloat16, torch.float32)
    close(y, rms(total, norm.weight + 1), 8e-3)
    norm = randomise(find("modules.GroupNorm")(4, 16, bias=True))
    close(norm(x[0]), functional.group_norm(x[0], 4, norm.weight, norm.bias))
    close(
        find("modules.layernorm.LayerNorm")(16, elementwise_affine=False)(x), functional.layer_norm(x, [16])
    )
    mlp = find("modules.GatedMLP")(16)
    assert mlp.up_proj.out_features == 256
    close(mlp(x), linear(mlp.down_proj, functional.silu(linear(mlp.gate_proj, x)) * linear(mlp.up_proj, x)))
    heads = x.view(2, 5, 2, 8)
    packed = heads.view(1, 10, 2, 8)
    _, k = find("modules.RotaryEmbedding")(8)(packed, packed, cu_seqlens=torch.tensor([0, 5, 10]))
    close(k.view_as(heads), rotate(heads, 8))
    labels, weight = torch.randint(7, (2, 5)), torch.randn(7, 16)
    want = functional.cross_entropy((x @ weight.T).mT, labels)
    close(find("modules.FusedLinearCrossEntropyLoss")()(x, labels, weight), want)


def test_input_guard():
    guarded = find("utils.input_guard")(no_guard_contiguous=["a"])(
        lambda a, b: (a.is_contiguous(), b.is_contiguous())
    )
    assert guarded(torch.ones(2, 3).T, b=torch.ones(2, 3).T) == (False, True)
