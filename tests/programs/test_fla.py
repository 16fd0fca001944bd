"""fla's layers: offroad's own, and the real ones over offroad's kernels."""

from support.hosts import run_host
from support.processes import UPSTREAM

LAYER = """
    import offroad
    from fla.layers import GatedDeltaNet
    from fla.models.utils import Cache
    from fla.modules.convolution import ShortConvolution

    layer = randomise(GatedDeltaNet(hidden_size=64, num_heads=2, head_dim=16, layer_idx=0)).cuda()
    x, mask = torch.randn(2, 70, 64).cuda(), torch.ones(2, 70, dtype=torch.long).cuda()
    want = torch.stack([gated_deltanet(layer, row) for row in x])
    close(layer(x)[0], want)

    mask[1, :9], want[1, :9], want[1, 9:] = 0, 0, gated_deltanet(layer, x[1, 9:])
    cache = Cache()
    steps = [layer(x[:, a:b], mask[:, :b], cache, use_cache=True)[0] for a, b in ((0, 66), (66, 67), (67, 70))]
    close(torch.cat(steps, 1), want)
    assert calls("delta_rule") == 4 and calls("conv1d") >= 10 and calls("norm") == 4, offroad.report()["calls"]
"""


def test_without_fla(tmp_path):
    run_host(tmp_path, [], LAYER)


def test_real_layers(tmp_path):
    source = """
    from fla.layers import GatedLinearAttention, KimiDeltaAttention
    from fla.models import GatedDeltaNetConfig, GatedDeltaNetForCausalLM
    from fla.ops import gla, kda, simple_gla
    from fla.ops.gla.naive import naive_recurrent_gla
    from fla.ops.kda.naive import naive_recurrent_kda
    from fla.ops.simple_gla.naive import naive_recurrent_simple_gla

    assert GatedDeltaNet.__module__ == "fla.layers.gated_deltanet"
    q, k, v, g = torch.randn(4, 2, 9, 2, 8)
    k, g, beta = unit(k).float(), -g.abs(), torch.rand(2, 9, 2)
    close(kda.chunk_kda(q, k, v, g, beta)[0], naive_recurrent_kda(q, k, v, g, beta)[0])
    close(gla.chunk_gla(q, k, v, g)[0], naive_recurrent_gla(q, k, v, g)[0])
    close(simple_gla.chunk_simple_gla(q, k, v, g[..., 0])[0], naive_recurrent_simple_gla(q, k, v, g[..., 0])[0])
    assert calls("delta_rule") == 7

    kimi = KimiDeltaAttention(64, head_dim=16, num_heads=2, layer_idx=0)
    for layer in kimi, GatedLinearAttention(hidden_size=64, layer_idx=0):
        layer, cache = randomise(layer), Cache()
        steps = [layer(part, past_key_values=cache, use_cache=True)[0] for part in x.split([68, 1, 1], 1)]
        close(torch.cat(steps, 1), layer(x)[0], 1e-4)

    from pkgutil import resolve_name

    small = dict(hidden_size=64, num_heads=2)
    for name, options in (
        ("layers.KimiDeltaAttention", dict(small, head_dim=16, num_v_heads=4, lower_bound=-3.0)),
        ("layers.DeltaNet", dict(small, use_gate=True, allow_neg_eigval=True)),
        ("layers.DeltaNet", dict(small, qk_activation="elu", qk_norm="sum", use_beta=False, use_short_conv=False)),
        ("layers.GatedLinearAttention", dict(small, num_kv_heads=1, use_short_conv=True, feature_map="relu")),
        ("layers.GatedLinearAttention", dict(small, gate_fn="sigmoid", clamp_min=-0.05)),
        ("modules.GroupLinear", dict(in_features=64, out_features=8, groups=4)),
        ("modules.BitLinear", dict(in_features=64, out_features=8, bias=True)),
        ("modules.feature_map.LearnablePolySketchNonNegativeFeatureMap", dict(head_dim=64, sketch_size=4, degree=8)),
        ("modules.feature_map.LearnableOuterProductFeatureMap", dict(head_dim=64, feature_dim=4)),
        *((f"modules.feature_map.{kind}FeatureMap", dict(head_dim=64)) for kind in ("Hedgehog", "T2R", "DPFP", "Hadamard")),
    ):
        theirs, ours = randomise(resolve_name(f"fla.{name}")(**options)), offroad.resolve(f"fla.{name}")(**options)
        assert type(theirs).__module__.startswith("fla.")
        ours.load_state_dict(theirs.state_dict())
        close(*(each(x[:, :12], mask[:, :12])[0] if "layers" in name else each(x[0, :3]) for each in (ours, theirs)), 1e-4)

    from transformers import MistralConfig
    from transformers.masking_utils import create_causal_mask, create_sliding_window_causal_mask

    masks, config = [], MistralConfig(sliding_window=4, attn_implementation="eager")
    for cache in Cache(), offroad.resolve("fla.models.utils.Cache")():
        for layer_idx, window in enumerate((None, 4)):
            cache.update(attn_state=(x[:, :4],), layer_idx=layer_idx, cache_kwargs={"window_size": window})
        cache.crop(-1)
        for layer_idx in (0, 1):
            cache.update(attn_state=(x[:, 3:7],), layer_idx=layer_idx)
        makers = create_causal_mask, create_sliding_window_causal_mask
        masks.append([make(config, x[:, :2], None, cache) for make in makers])
        masks[-1] += [state["attn_state"][0] for state in cache]
    assert all(map(torch.equal, *masks))

    config = GatedDeltaNetConfig(
        hidden_size=32, head_dim=8, num_heads=2, num_hidden_layers=2, vocab_size=50, eos_token_id=None
    )
    model = randomise(GatedDeltaNetForCausalLM(config))
    tokens = model.generate(torch.tensor([[3, 9, 4]]), max_new_tokens=5, do_sample=False)
    assert torch.equal(model(tokens).logits[:, 2:-1].argmax(-1), tokens[:, 3:])
    """
    run_host(tmp_path, ["fla", UPSTREAM / "triton"], LAYER + source)


def test_layers_that_offroad_has_no_op_for(tmp_path):
    """Their Triton kernels are compiled."""
    source = """
    import warnings, offroad
    warnings.filterwarnings("error", "offroad")
    from fla.layers import HGRN2Attention, NativeSparseAttention, RWKV7Attention, hgrn2, nsa, rwkv7
    from fla.ops.generalized_delta_rule.dplr.naive import dplr_recurrence
    from fla.ops.gla.naive import naive_recurrent_gla
    from fla.ops.nsa.naive import naive_nsa

    def naive_rwkv7(r, w, k, v, a, b, scale, **_):
        o, state = dplr_recurrence(*(x.transpose(1, 2) for x in (r * r.shape[-1] ** 0.5 * scale, k, v, a, b, w)))
        return o.transpose(1, 2), state

    def naive_gla(q, k, v, g=None, gk=None, **_):
        return naive_recurrent_gla(q, k, v, gk if g is None else g)

    sparse = dict(num_heads=16, num_kv_heads=1, head_dim=16, block_size=32, block_counts=2, window_size=16)
    for layer, module, kernel, naive in (
        (RWKV7Attention(hidden_size=64, head_dim=32, layer_idx=0, num_hidden_layers=2), rwkv7, "chunk_rwkv7", naive_rwkv7),
        (HGRN2Attention(hidden_size=64, expand_ratio=32, layer_idx=0), hgrn2, "chunk_gla", naive_gla),
        (NativeSparseAttention(64, **sparse, layer_idx=0), nsa, "parallel_nsa", naive_nsa),
    ):
        layer, x = randomise(layer).cuda().eval(), torch.randn(2, 100, 64).cuda()
        got, calls_made = layer(x)[0], []
        setattr(module, kernel, lambda *args, **kwargs: calls_made.append(1) or naive(*args, **kwargs))
        close(got, layer(x)[0], 1e-4)
        assert calls_made
    compiled = " ".join(row["target"] for row in offroad.report()["patches"] if "is compiled" in row["reason"])
    assert "chunk_dplr_fwd" in compiled and "parallel_nsa_fwd" in compiled
    """
    run_host(tmp_path, ["fla", UPSTREAM / "triton"], source)
