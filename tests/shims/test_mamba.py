"""mamba_ssm's functions and layers, beyond its golden cases."""

import math
from functools import partial
from types import SimpleNamespace

import pytest
import torch
from support import processes
from support.ops import ints
from torch import nn
from torch.testing import assert_close

import offroad
from offroad.ops.ssm import reference
from offroad.ops.ssm.call import Call


def find(name):
    return offroad.resolve(f"mamba_ssm.{name}")


Mamba, Mamba2, LMHead = find("Mamba"), find("Mamba2"), find("MambaLMHeadModel")
Config, Params = find("models.config_mamba.MambaConfig"), find("utils.generation.InferenceParams")
MHA, scan = find("modules.mha.MHA"), find("selective_scan_fn")
chunk_scan = find("ops.triton.ssd_combined.mamba_chunk_scan_combined")
update = find("ops.triton.selective_state_update.selective_state_update")
close = partial(assert_close, atol=2e-5, rtol=1e-4)
SMALL = {"d_state": 16, "headdim": 8}
LAYERS = {
    "mamba": Mamba,
    "mamba, odd sizes": partial(Mamba, d_state=5, d_conv=2, expand=1.5, bias=True, conv_bias=False),
    "mamba2": partial(Mamba2, **SMALL),
    "mamba2, mlp": partial(Mamba2, **SMALL, d_ssm=32, ngroups=2, norm_before_gate=True),
    "mamba2, no norm": partial(Mamba2, **SMALL, rmsnorm=False, D_has_hdim=True),
    "mha": partial(MHA, num_heads=4, num_heads_kv=2, head_dim=16, rotary_emb_dim=8, causal=True),
}


@pytest.fixture(autouse=True)
def _no_grad():
    with torch.no_grad():
        yield


def scrambled(module):
    for parameter in module.parameters():
        parameter.add_(torch.randn_like(parameter), alpha=0.1)
    return module


def language_model(layer="Mamba1", **options):
    options |= {"ssm_cfg": {"layer": layer} | (SMALL if layer == "Mamba2" else {}), "attn_layer_idx": [1]}
    attention = {"num_heads": 2, "causal": True, "rotary_emb_dim": 8}
    return scrambled(LMHead(Config(32, 16, n_layer=3, vocab_size=50, attn_cfg=attention, **options)))


@pytest.mark.parametrize("prompt", [1, 2, 19])
@pytest.mark.parametrize("name", LAYERS)
def test_cached_decoding_equals_a_full_pass(name, prompt, backend):
    layer, x = scrambled(LAYERS[name](24, layer_idx=0)), torch.randn(2, prompt + 5, 24)
    params = Params(max_seqlen=30, max_batch_size=2)
    for _ in range(2):  # the second round starts from a used cache
        params.reset(30, 2)
        outputs = []
        for part in x.split([prompt, *[1] * 5], 1):
            outputs.append(layer(part, inference_params=params))
            params.seqlen_offset += part.shape[1]
        close(torch.cat(outputs, 1), layer(x))


@pytest.mark.parametrize("allocated", [False, True])
@pytest.mark.parametrize("name", ["mamba", "mamba2", "mha"])
def test_parts_of_a_batch_keep_their_own_rows(name, allocated):
    layer, x, params = scrambled(LAYERS[name](24, layer_idx=0)), torch.randn(4, 6, 24), Params(9, 4)
    if allocated:
        params.key_value_memory_dict[0] = layer.allocate_inference_cache(4, 9)
    want = layer(x)
    for tokens in (slice(0, 4), slice(4, 5), slice(5, 6)):
        for rows in (slice(0, 2), slice(2, 4)):
            params.seqlen_offset, params.batch_size_offset = tokens.start, rows.start
            close(layer(x[rows, tokens], inference_params=params), want[rows, tokens])
    with pytest.raises(ValueError, match="ends at row 6"):
        layer(x[:, :1], inference_params=params)


def test_attention_decodes_rows_of_different_lengths():
    layer, x, params = scrambled(LAYERS["mha"](24, layer_idx=0)), torch.randn(2, 7, 24), Params(9, 2)
    layer(x[:, :6], inference_params=params)
    params.seqlen_offset, params.lengths_per_sample = 6, ints(3, 6)
    rows = [0, 1], [3, 6]
    close(layer(x[rows][:, None], inference_params=params)[:, 0], layer(x)[rows])


def test_packed_prefill_leaves_each_sequence_its_own_state(backend):
    layer, lengths = scrambled(Mamba2(16, **SMALL, layer_idx=0)), [2, 0, 70, 17]
    x, following, params = torch.randn(1, 89, 16), torch.randn(4, 1, 16), Params(99, 4)
    ids = torch.arange(4).repeat_interleave(torch.tensor(lengths))[None].int()
    out = layer(x, seq_idx=ids, cu_seqlens=ints(0, 2, 2, 72, 89), inference_params=params)
    params.seqlen_offset = 70
    rows = zip(
        x.split(lengths, 1), out.split(lengths, 1), layer(following, inference_params=params), strict=True
    )
    for i, (part, got, step) in enumerate(rows):
        close(torch.cat([got[0], step]), layer(torch.cat([part, following[i : i + 1]], 1))[0])


@pytest.mark.parametrize("layer", ["Mamba1", "Mamba2"])
def test_generation_and_checkpoints(layer, tmp_path):
    model, ids = language_model(layer, tie_embeddings=layer == "Mamba1"), torch.randint(50, (2, 5))
    result = model.generate(ids, 12, cg=True, return_dict_in_generate=True, output_scores=True)
    logits = model(result.sequences).logits
    assert logits.shape == (2, 12, 56) and torch.equal(result.sequences[:, 5:], logits[:, 4:-1].argmax(2))
    close(torch.stack(result.scores, 1), logits[:, 4:-1])
    model.save_pretrained(tmp_path / "modèle")
    loaded = LMHead.from_pretrained(tmp_path / "modèle")
    assert loaded.config == model.config and torch.equal(loaded(result.sequences).logits, logits)
    half = LMHead.from_pretrained(str(tmp_path / "modèle"), dtype=torch.bfloat16)
    assert_close(half(result.sequences).logits.float(), logits, atol=0.15, rtol=0.05)


@pytest.mark.parametrize("name", ["mamba", "mamba2"])
def test_layers_compile_train_and_autocast(name):
    layer, x = LAYERS[name](16), torch.randn(2, 21, 16)
    close(torch.compile(layer, fullgraph=True, backend="aot_eager")(x), layer(x))
    with torch.autocast("cpu"):
        low = layer(x)
    assert low.dtype == torch.bfloat16
    assert_close(low.float(), layer(x), atol=0.05, rtol=0.05)
    with torch.enable_grad():
        layer(x).square().sum().backward()
    assert all(p.grad.isfinite().all() and p.grad.any() for p in layer.parameters())


def test_autograd_does_not_keep_every_state():
    u, A, B, kept = torch.rand(1, 64, 1024), -torch.rand(64, 32), torch.randn(1, 32, 1024), {}

    def note(tensor):
        kept[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    with torch.enable_grad(), torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        scan(u, u, A.requires_grad_(), B, B)
    assert 0 < sum(kept.values()) < 8 * u.nbytes  # the states are 32 times u


def test_the_old_norm_and_block_go_with_the_new():
    old, new = find("ops.triton.layernorm.RMSNorm"), find("ops.triton.layer_norm.RMSNorm")
    assert isinstance(new(4), old) and not isinstance(nn.LayerNorm(4), old)
    assert old(4, 1e-5, "cpu", torch.float16).weight.dtype == torch.float16
    block, x = find("modules.mamba_simple.Block")(8, Mamba, old, True), torch.randn(1, 3, 8)
    close(block(x, x), (block.mixer(nn.functional.rms_norm(2 * x, [8], eps=1e-5)), 2 * x))


def test_playing_1x():
    processes.hosted(
        """
        import mamba_ssm
        from mamba_ssm.models.config_mamba import MambaConfig
        from mamba_ssm.models.mixer_seq_simple import MixerModel, create_block
        assert mamba_ssm.__version__.startswith("1.2.0")
        assert create_block(8, {"d_state": 3}, 1e-3).mixer.d_state == 3
        assert MixerModel(8, 1, 11).embedding.num_embeddings == 11
        model = mamba_ssm.MambaLMHeadModel(MambaConfig(8, 2, 16))
        assert len(model.backbone.layers) == 2 and model.lm_head.out_features == 16
        """,
        *("--as", "mamba-ssm==1.2.0"),
    )


def test_mamba2_simple_starts_from_its_learnt_state():
    simple = scrambled(find("modules.mamba2_simple.Mamba2Simple")(16, **SMALL, learnable_init_states=True))
    x, weights = torch.randn(2, 9, 16), simple.state_dict()
    first, full = weights.pop("init_states"), Mamba2(16, **SMALL, layer_idx=0)
    full.load_state_dict(weights)
    states = full.allocate_inference_cache(2, 9)
    states[1].copy_(first)
    close(simple(x), torch.cat([full.step(token, *states)[0] for token in x.split(1, 1)], 1))


def test_the_compiled_module_as_wrappers_read_it(backend):
    u, delta, z = torch.randn(3, 2, 6, 9)
    arguments = (u, delta, -torch.rand(6, 4), *torch.randn(2, 2, 3, 4, 9), torch.randn(6))
    fwd = offroad.resolve("selective_scan_cuda.fwd")
    out, x, gated = fwd(*arguments, z, None, True)
    close((gated, x[:, :, -1, 1::2]), scan(*arguments, z, None, True, True))
    close(fwd(*arguments, None, None, True)[0], out)
    close(out, scan(*arguments, None, None, True))
    assert out.is_contiguous()


@pytest.mark.parametrize("groups", [(2, 3), (6, 1), (None, 2)], ids=str)
def test_B_and_C_may_be_grouped_differently(groups, backend):
    u, delta, A = torch.randn(2, 12, 9), torch.rand(2, 12, 9), -torch.rand(12, 4)
    pair = [torch.randn(12, 4) if n is None else torch.randn(2, n, 4, 9) for n in groups]
    each = [
        x[..., None].expand(2, -1, -1, 9) if x.dim() == 2 else x.repeat_interleave(12 // x.shape[1], 1)
        for x in pair
    ]
    close(scan(u, delta, A, *pair), scan(u, delta, A, *each))


def test_the_step_takes_expanded_views(backend):
    state, x, (B, C) = torch.randn(2, 3, 20, 16), torch.randn(2, 3, 20), torch.randn(2, 2, 1, 16)
    dt, A, D, bias = torch.randn(2, 3), -torch.rand(3), torch.randn(3), torch.randn(3)
    want = reference.run(Call(x, dt, A, B, C, D, None, bias, state, softplus=True, return_state=True))
    dt, D, bias = (y[..., None].expand(*y.shape, 20) for y in (dt, D, bias))
    out = update(state, x, dt, A[:, None, None].expand(3, 20, 16), B, C, D, None, bias, True)
    close((out, state), (want[0].float(), want[1].float()))


@pytest.mark.parametrize("one_decay", [False, True])
def test_long_sequences_on_many_threads(one_decay, backend, monkeypatch):
    """Slow decay, so that an error in exp would build up; and heads that do not share out evenly."""
    from offroad.ops.ssm import _op

    monkeypatch.setattr("offroad.ops._extension.get_num_threads", lambda: 3)
    x, dt, (B, C) = torch.randn(1, 700, 5, 72), torch.randn(1, 700, 5) - 5, torch.randn(2, 1, 700, 1, 24)
    A = -torch.rand(5) if one_decay else -torch.rand(5, 72, 24)
    call = Call(x, dt, A, B, C, ends=ints(700, 129, 128), softplus=True, return_state=True)
    close(_op(call), tuple(result.float() for result in reference.run(call)))


def test_the_native_scan_keeps_nan_to_its_own_sequence_and_future(isa):
    x, dt, B = torch.randn(1, 20, 2, 8), torch.rand(1, 20, 2), torch.randn(1, 20, 1, 4)
    x[0, 6] = math.nan
    out = chunk_scan(x, dt, -torch.ones(2), B, B, 8, seq_idx=(torch.arange(20) > 9).int()[None])
    assert out.isnan().flatten(2).any(2)[0].tolist() == [6 <= t <= 9 for t in range(20)]


def test_a_growing_state_overflows_as_exp_does(backend):
    ones = torch.ones(1, 1, 2)
    out = scan(ones, -ones, torch.tensor([[-200.0]]), ones, ones)
    assert not out[0, 0, 1].isfinite()


def _decode(layer, tokens=1, batch=1):
    cache = {0: layer.allocate_inference_cache(1, 9)}
    params = SimpleNamespace(seqlen_offset=3, key_value_memory_dict=cache)
    return layer(torch.ones(batch, tokens, 8), inference_params=params)


U, A, B = torch.ones(1, 4, 3), torch.ones(4, 2), torch.ones(1, 2, 3)
X, DT = torch.ones(1, 3, 2, 4), torch.ones(1, 3, 2)
ERRORS = {
    "two items for each token": lambda: scan(U, U, A.cfloat(), B, B),
    r"delta must have shape \(1, 4, 3\)": lambda: scan(U, U[:, :2], A, B, B),
    "3 groups of C do not divide": lambda: scan(U, U, A, B, torch.ones(1, 3, 2, 3)),
    "u must have dtype": lambda: scan(U.double(), U, A, B, B),
    "initial_states must have shape": lambda: chunk_scan(X, DT, A[0], X, X, 8, initial_states=X),
    "cu_seqlens must be a tensor": lambda: chunk_scan(X, DT, A[0], X, X, 8, return_varlen_states=True),
    "dt_limit must be": lambda: chunk_scan(X, DT, A[0], X, X, 8, dt_limit=(1, 0)),
    r"state_batch_indices\[0\] = 1 is out of range": lambda: update(
        torch.ones(1, 4, 2), U[..., 0], U[..., 0], A, B[..., 0], B[..., 0], state_batch_indices=ints(1)
    ),
    "one token at a time": lambda: _decode(Mamba(8, layer_idx=0), tokens=2),
    "ends at row 2, but inference_params holds 1": lambda: _decode(Mamba(8, layer_idx=0), batch=2),
    "needs a layer_idx": lambda: _decode(Mamba(8)),
    "process_group": lambda: Mamba2(64, process_group=object()),
    "headdim = 64 does not divide": lambda: Mamba2(40),
    "d_conv": lambda: MHA(8, 2, d_conv=4),
    "'Mamba1' or 'Mamba2'": lambda: language_model("Mamba3"),
    "no selective_scan_cuda.bwd": lambda: offroad.resolve("selective_scan_cuda.bwd")(),
}


@pytest.mark.parametrize("message", ERRORS)
def test_errors_name_their_cause(message):
    with pytest.raises(RuntimeError, match=message):
        ERRORS[message]()
