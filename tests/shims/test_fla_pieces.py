"""fla's smaller functions and modules against their formulas, and its references against its kernels."""

from itertools import pairwise
from types import SimpleNamespace

import pytest
import torch
from support.oracles import close, randomise, recurrence, rms, rotate, unit
from torch.nn import functional
from torch.testing import assert_close

import offroad

EDGES = [0, 1, 1, 12, 19]


def find(name):
    return offroad.resolve(f"fla.{name}")


def parts(*tensors):
    """Those of each sequence of EDGES that has tokens, with its number."""
    return [(i, *(x[0, a:b] for x in tensors)) for i, (a, b) in enumerate(pairwise(EDGES)) if a < b]


def test_norms_with_a_gate_or_a_linear_layer():
    (x, gate, residual), weight, bias = torch.randn(3, 2, 5, 16), torch.randn(7, 16), torch.randn(7)
    total, by_group = x + residual, lambda y: functional.group_norm(y.view(10, 16), 2).view(y.shape)
    normed = functional.layer_norm(total, [16])
    for name, arguments, want in (
        ("FusedLayerNormGated", (16, True, True, "sigmoid"), lambda m: (normed * m.weight + m.bias) * gate.sigmoid()),
        ("FusedLayerNormSwishGate", (16,), lambda m: normed * m.weight * functional.silu(gate)),
        ("FusedLayerNormSwishGateLinear", (16,), lambda m: normed * m.weight * functional.silu(gate)),
        ("FusedRMSNormSwishGateLinear", (16,), lambda m: rms(total, m.weight) * functional.silu(gate)),
        ("LayerNormLinear", (16, True, True), lambda m: normed * m.weight + m.bias),
        ("RMSNormLinear", (16,), lambda m: rms(total, m.weight)),
        ("GroupNormLinear", (2, 16), lambda m: by_group(total) * m.weight),
        ("layernorm.GroupNormRef", (2, 16), lambda m: by_group(total) * m.weight),
    ):  # fmt: skip
        module = randomise(find(f"modules.{name}")(*arguments))
        inputs = x, *[gate] * ("Gate" in name), *[weight, bias] * ("Linear" in name)
        y, got = module(*inputs, residual, prenorm=True)
        close(y, want(module).float() @ weight.T + bias if "Linear" in name else want(module))
        close(got, total)


def test_activations_and_gates():
    (x, y), (A_log, bias) = torch.randn(2, 3, 4, 8) * 2, torch.randn(2, 8)
    close(find("modules.activations.sigmoidglu")(x, y), x.sigmoid() * y)
    raised = torch.where(x > 0, x ** (2.5 / (x.sqrt() + 1)), x)
    close(find("modules.activations.powglu")(x, y, 2.5), raised * x.sigmoid() * y)
    mlp = find("modules.GatedMLP")(8, hidden_act="powlu", powglu_power=2.0)
    hidden = mlp.gate_proj(x), mlp.up_proj(x)
    close(mlp(x), find("modules.activations.powglu_linear")(*hidden, mlp.down_proj.weight, None, 2.0))
    close(
        find("ops.gated_delta_rule.gate.fused_gdn_gate")(x, A_log, bias),
        -A_log.exp() * functional.softplus(x + bias),
    )
    angles = torch.arange(4)[:, None] * 10000 ** -(torch.arange(2) / 2)
    for interleaved in (False, True):
        got = find("modules.rotary.rotary_embedding_ref")(
            x[:, :, None], angles.cos(), angles.sin(), interleaved
        )
        close(got, rotate(x[:, :, None], 4, interleaved=interleaved))


def test_feature_maps_give_their_kernels():
    q, k = torch.randn(2, 5, 8)
    score = (q * k).sum(-1) / 8**0.5
    taylor, rebased = (find(f"modules.feature_map.{name}FeatureMap") for name in ("Taylor", "Rebased"))
    close((taylor(8)(q) * taylor(8)(k)).sum(-1), 1 + score + score**2 / 2)
    close((rebased(8, normalize=False)(q) * rebased(8, normalize=False)(k)).sum(-1), score**2)


def test_token_shift_goes_on_from_its_cache():
    x, cache, edges = torch.randn(1, 19, 3), torch.randn(4, 3), torch.tensor(EDGES)
    shift = find("modules.token_shift.token_shift")
    delta, last = shift(x, edges, cache, True)
    close(delta[0], torch.cat([torch.cat([cache[i, None], part[:-1]]) - part for i, part in parts(x)]))
    close(last, torch.stack([x[0, 0], cache[1], x[0, 11], x[0, 18]]))
    close(shift(x, edges), find("modules.token_shift.token_shift_ref")(x, edges))


@pytest.mark.parametrize("reverse", [False, True])
def test_running_sums(reverse):
    x, edges = torch.randn(1, 19, 2, 3), torch.tensor(EDGES)
    x[0, 0] = 1e9  # which must not reach the next sequence's rounding

    def sums(pieces):
        return torch.cat([y.flip(0).cumsum(0).flip(0) if reverse else y.cumsum(0) for y in pieces])[None]

    whole = [part for _, part in parts(x)]
    chunks = [chunk for part in whole for chunk in part.split(4)]
    assert_close(find("ops.utils.chunk_global_cumsum")(x, reverse, edges), sums(whole))
    assert_close(find("ops.utils.chunk_local_cumsum")(x, 4, reverse, 2.0, edges), 2 * sums(chunks))
    assert_close(find("ops.utils.chunk_local_cumsum")(x, 4, reverse), sums(x[0].split(4)))
    assert_close(
        find("ops.utils.mean_pooling")(x, 4, edges)[0], torch.stack([chunk.mean(0) for chunk in chunks])
    )


def test_indices_and_packing():
    edges, x = torch.tensor([0, 3, 3, 5]), torch.arange(1.0, 6)[:, None]
    assert find("ops.utils.prepare_chunk_indices")(edges, 2).tolist() == [[0, 0], [0, 1], [2, 0]]
    assert find("ops.utils.prepare_chunk_offsets")(edges, 2).tolist() == [0, 2, 2, 3]
    assert find("ops.utils.prepare_token_indices")(edges).T.tolist() == [[0, 0, 0, 2, 2], [0, 1, 2, 0, 1]]
    padded = find("ops.utils.unpack_sequence")(x, edges)
    assert padded[..., 0].tolist() == [[1, 2, 3], [0, 0, 0], [0, 4, 5]]
    assert torch.equal(find("ops.utils.pack_sequence")(padded, edges), x)
    q, (k,), places, _, longest = find("layers.utils.unpad_input")(padded, [padded], padded[..., 0] > 0, 3)
    assert (
        torch.equal(q, x) and torch.equal(k, x) and places.tolist() == [0, 1, 2, 7, 8] and longest == (3, 3)
    )


@pytest.mark.parametrize("reverse", [False, True])
def test_fixed_decays_and_reversal(reverse):
    (q, k, v), heads = torch.randn(3, 1, 19, 2, 8), torch.arange(2.0)[:, None]
    for name, more, decay in (
        ("retention", (), (1 - 2 ** (-5 - heads)).log()),
        ("lightning_attn", (1, 4), -3 * heads),
        ("linear_attn", (), 0 * heads),
    ):
        out, states = find(f"ops.fused_recurrent_{name}")(
            q, k, v, *more, output_final_state=True, reverse=reverse, cu_seqlens=torch.tensor(EDGES)
        )
        for i, got, *inputs in parts(out, q, k, v):
            want, state = recurrence(*(x.flip(0) if reverse else x for x in inputs), decay.expand(19, 2, 1))
            close(got, want.flip(0) if reverse else want)
            close(states[i], state)


def test_normalised_linear_attention_is_a_weighted_mean():
    (q, k, v), attend = torch.rand(3, 2, 9, 2, 4), find("ops.chunk_linear_attn")
    weights = torch.einsum("bthd,bshd->bhts", q, k).tril()
    want = torch.einsum("bhts,bshd->bthd", weights / weights.sum(3, keepdim=True), v)
    first, state = attend(q[:, :4], k[:, :4], v[:, :4], output_final_state=True)
    close(torch.cat([first, attend(q[:, 4:], k[:, 4:], v[:, 4:], initial_state=state)[0]], 1), want)
    close(find("ops.linear_attn.naive.naive_chunk_linear_attn")(q, k, v, normalize=True), want)
    close(find("ops.parallel_simple_gla")(q, k, v, scale=1.0, output_attentions=True)[1], weights)


def test_the_references_are_plain_torch(calls):
    (q, k, v, g), beta = torch.randn(4, 2, 9, 2, 8), torch.rand(2, 9, 2)
    shared = {
        "q": q,
        "k": unit(k).float(),
        "v": v,
        "initial_state": torch.randn(2, 2, 8, 8),
        "output_final_state": True,
    }
    forms = {
        "gated_delta_rule": {"g": -g[..., 0].abs(), "beta": beta},
        "kda": {"g": -g.abs(), "beta": beta},
        "gla": {"gk": -g.abs()},
        "simple_gla": {"g": -g[..., 0].abs()},
    }
    got = [find(f"ops.{op}.naive.naive_recurrent_{op}")(**shared, **more) for op, more in forms.items()]
    assert not calls()
    assert_close(got, [find(f"ops.fused_recurrent_{op}")(**shared, **more) for op, more in forms.items()])


@pytest.mark.parametrize("op", ["gated_delta_rule", "kda", "gla"])
def test_intermediate_states_are_those_at_the_chunks_starts(op):
    (q, k, v, g), beta, state = torch.randn(4, 1, 140, 2, 4), torch.rand(1, 140, 2), torch.randn(2, 2, 4, 4)
    g, chunk = -0.02 * g.abs(), find(f"ops.chunk_{op}")
    inputs = q, unit(k).float(), v, g[..., 0] if op == "gated_delta_rule" else g, *[beta] * (op != "gla")
    _, final, states = chunk(
        *inputs, initial_state=state, cu_seqlens=torch.tensor([0, 5, 140]), return_intermediate_states=True
    )
    later = [
        chunk(*(x[:, 5:end] for x in inputs), initial_state=state[1:], output_final_state=True)[1]
        for end in (69, 133)
    ]
    assert final is None
    close(states[0], torch.cat([state, *later]))


@torch.no_grad()
def test_kda_decodes_in_a_pool():
    (q, k, v, g), beta, pool = torch.randn(4, 2, 1, 2, 4), torch.rand(2, 1, 2), torch.randn(3, 2, 4, 4)
    slots, after = torch.tensor([2, 0]), pool.clone()
    want, after[slots] = find("ops.chunk_kda")(q, k, v, g, beta, None, pool[slots], True)
    decode = find("ops.kda.fused_recurrent.fused_recurrent_kda_fwd")
    assert_close(decode(q, k, v, g, beta, initial_state=pool, ssm_state_indices=slots), (want, after))
    assert_close(pool, after)


def test_out_is_written_and_the_old_keyword_warns():
    (q, k, v), out = torch.randn(3, 1, 5, 2, 4), torch.zeros(1, 5, 2, 4)
    with pytest.warns(DeprecationWarning, match="state_v_first"):
        assert find("ops.fused_recurrent_gla")(q, k, v, out=out, transpose_state_layout=True)[0] is out
    close(out[0], recurrence(q[0], k[0], v[0], torch.zeros(5, 2, 1))[0])


def test_soft_capped_loss_and_fused_bitlinear():
    x, labels = torch.randn(5, 8) * 4, torch.randint(8, (5,))
    loss = find("modules.FusedCrossEntropyLoss")(logit_scale=0.5, logit_softcapping=2.0)
    close(loss(x, labels), functional.cross_entropy(2 * (x / 4).tanh(), labels))
    layer = randomise(find("modules.FusedBitLinear")(8, 3, True))
    y, step = rms(x, layer.norm.weight, 1e-8), layer.weight.abs().mean()
    unit_of_y = y.abs().amax(1, keepdim=True) / 127
    weight = (layer.weight / step).round().clamp(-1, 1) * step
    close(layer(x), ((y / unit_of_y).round() * unit_of_y).float() @ weight.T + layer.bias)


def test_assert_close_judges_by_the_ratio_of_rms():
    x, check = torch.ones(4), find("utils.assert_close")
    check("near", x, x * 1.01, 0.02)
    for wrong in (x * 1.03, x * torch.nan):
        with pytest.raises(AssertionError, match="far"):
            check("far", x, wrong, 0.02)


def test_packed_functions_read_no_values():
    x, edges = torch.empty(1, 19, 2, 4, device="meta"), torch.empty(5, dtype=torch.int32, device="meta")
    layer = offroad.resolve("mamba_ssm.Mamba3")(8, 8, headdim=4, is_mimo=True, device="meta")
    results = (
        find("ops.fused_recurrent_linear_attn")(x, x, x, reverse=True, normalize=True, cu_seqlens=edges)[0],
        find("ops.utils.chunk_local_cumsum")(x, 4, cu_seqlens=edges),
        find("modules.token_shift.token_shift")(x.flatten(2), edges),
        layer(x.flatten(2), cu_seqlens=edges),
    )
    assert [y.numel() for y in results] == [x.numel()] * 4


def test_a_cache_keeps_its_states_when_it_is_converted():
    Cache, state, keys = find("models.utils.Cache"), torch.randn(2, 3), torch.randn(2, 5, 4)
    cache = Cache()
    cache.update(state, (keys, keys))
    assert Cache.from_legacy_cache(cache) is cache and cache.get_seq_length(0, None) == 5
    for copy in (
        type("Own", (Cache,), {}).from_legacy_cache(cache),
        Cache.from_legacy_cache(tuple(cache), 5),
    ):
        copy.batch_repeat_interleave(2)
        copy.batch_select_indices(torch.tensor([2, 1]))
        assert copy.get_seq_length() == 5 and torch.equal(copy[0]["attn_state"][0], keys.flip(0))
        assert torch.equal(cache[0]["recurrent_state"], state)
    with pytest.raises(ValueError, match="must hold fla's states"):
        Cache.from_legacy_cache(SimpleNamespace(get_seq_length=lambda: 3))


def test_an_rms_gates_activation_follows_its_dtype_argument():
    (x, g), weight = torch.randn(2, 3, 8), torch.randn(4, 8)
    layer = find("modules.norm.FusedRMSNormGatedLinear")(8, True, 1e-5, None, None, "sigmoid")
    close(layer(x, g, weight), (functional.rms_norm(x, (8,), eps=1e-5) * g.sigmoid()) @ weight.T)
