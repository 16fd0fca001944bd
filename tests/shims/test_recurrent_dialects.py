"""What the golden cases leave out of the conv, delta rule and norm dialects."""

import inspect

import pytest
import torch
import torch.nn.functional as F
from support import golden
from support.ops import ints, same
from torch.overrides import TorchFunctionMode
from torch.testing import assert_close

from offroad import resolve

CONV = "vllm.model_executor.layers.mamba.ops.causal_conv1d"
FLA = "vllm.third_party.flash_linear_attention.ops"
ASCEND = "vllm_ascend._310p.ops.causal_conv1d"
fla_chunk = resolve("fla.ops.gated_delta_rule.chunk_gated_delta_rule")
fla_recurrent = resolve("fla.ops.gated_delta_rule.fused_recurrent_gated_delta_rule")


def case(name):
    metadata, _, arguments = golden.load(golden.ROOT / f"recurrent/{name}.safetensors")
    return resolve(metadata["call"]), arguments


def tokens(rows, length, heads=2, dim=16):
    q, k, v = torch.randn(3, rows, length, heads, dim)
    return q, F.normalize(k, dim=-1), v, -torch.rand(rows, length, heads), torch.rand(rows, length, heads)


def test_old_and_new_paths_give_the_same_functions():
    for name in (
        "chunk_gated_delta_rule",
        "fused_recurrent.fused_recurrent_gated_delta_rule",
        "layernorm_guard.LayerNormFn",
    ):
        assert resolve(f"vllm.model_executor.layers.fla.ops.{name}") is resolve(f"{FLA}.{name}")
    assert resolve("fla.modules.l2norm.l2norm") is resolve("fla.modules.norm.l2norm.l2norm")
    assert list(inspect.signature(fla_recurrent).parameters)[4] == "gk"
    with pytest.raises(LookupError):
        resolve("vllm._versions.reordered")


@pytest.mark.parametrize(
    ("name", "change", "blamed"),
    [
        ("pkg_update_indices", {"conv_state_indices": ints(3, 0, 5, 1)}, r"conv_state_indices\[2\] = 5"),
        ("pkg_update_indices", {"weight": torch.ones(15, 4)}, "weight"),
        ("pkg_update_indices", {"weight": torch.ones(16, 5)}, "conv_state has 3 columns"),
        ("pkg_update_indices", {"x": torch.ones(4, 16).double()}, "x must have dtype"),
        ("pkg_update_circular", {"cache_seqlens": ints(0, 1, -1, 0)}, "cache_seqlens"),
        ("pkg_fn_states", {"final_states_out": torch.ones(2, 16, 4)}, "final_states_out"),
        ("pkg_fn_states", {"initial_states": torch.ones(2, 16, 4)}, "initial_states"),
        (
            "pkg_fn_states",
            {"seq_idx": torch.zeros(2, 9).int()},
            "seq_idx cannot be combined with return_final_states",
        ),
        ("vllm_fn_varlen", {"cache_indices": ints(4, 1, 6, 2, 5, 8)}, "cache_indices"),
        ("vllm_fn_varlen", {"query_start_loc": ints(0, 1, 3, 6, 14, 23, 41)}, "query_start_loc"),
        ("vllm_update_spec", {"num_accepted_tokens": ints(1, 2, 3, 5)}, "num_accepted_tokens"),
        ("vllm_update_spec", {"num_accepted_tokens": ints(1, 2, 3, 0)}, "num_accepted_tokens"),
        ("vllm_update_spec", {"query_start_loc": ints(0, 4, 8, 11, 16)}, "sequence 3 has 5 tokens"),
        ("vllm_update_out", {"out": torch.ones(3, 25)}, "out"),
        ("ascend_fn", {"cache_indices": None}, "cache_indices"),
        ("ascend_update_decode", {"conv_state_indices": ints(0, -1, 4)}, "conv_state_indices"),
        ("fla_chunk_t63", {"cu_seqlens": ints(0, 63)}, "batch size of 1"),
        ("fla_chunk_t63", {"head_first": True}, "head_first"),
        ("fla_chunk_t63", {"chunk_size": 48}, "chunk_size"),
        ("fla_chunk_t63", {"allow_neg_eigval": True}, "allow_neg_eigval"),
        ("fla_chunk_t63", {"use_gate_in_kernel": True}, "A_log"),
        ("fla_chunk_varlen", {"initial_state": torch.ones(3, 4, 8, 16)}, "initial_state"),
        ("vllm_packed_decode", {"ssm_state_indices": ints(2, 0, 4, -1, 6)}, r"ssm_state_indices\[4\]"),
        ("vllm_packed_decode", {"mixed_qkv": torch.ones(5, 95)}, "mixed_qkv"),
        ("vllm_packed_decode", {"a": torch.ones(5, 3)}, "^a must"),
        ("vllm_packed_decode", {"out": torch.ones(5, 4, 8)}, "^out must"),
        ("vllm_recurrent_spec", {"num_accepted_tokens": ints(2, 3, 1, 4)}, "num_accepted_tokens"),
        (
            "vllm_recurrent_spec",
            {"ssm_state_indices": ints([1, 2, 3], [6, 5, 4], [7, 8, 9], [10, 11, 13])},
            "slot 13",
        ),
        ("vllm_recurrent_decode", {"cu_seqlens": ints(0, 2, 2, 3, 4)}, "ssm_state_indices allows 1"),
        ("vllm_sigmoid_decode", {"b": torch.ones(4, 3)}, "^b must"),
        ("vllm_chunk_core_attn_out", {"core_attn_out": torch.ones(9).half()}, "core_attn_out"),
        ("vllm_prep", {"head_v_dim": 9}, "conv_output"),
        ("vllm_layernorm_groups", {"group_size": 10}, "group_size"),
        ("vllm_layernorm_groups", {"activation": "gelu"}, "activation"),
        ("vllm_layernorm_groups", {"z": torch.ones(48)}, "^z must"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_input_raises_before_any_write(name, change, blamed, backend):
    function, arguments = case(name)
    before = {key: value.clone() for key, value in arguments.items() if isinstance(value, torch.Tensor)}
    with pytest.raises(ValueError, match=blamed):
        function(**arguments | change)
    assert all(same(arguments[key], value) for key, value in before.items())


@pytest.mark.parametrize(
    ("name", "change"),
    [
        ("pkg_fn_plain", {"activation": "gelu"}),
        ("vllm_fn_varlen", {"block_idx_last_scheduled_token": ints(0)}),
        ("vllm_update_decode", {"initial_state_idx": ints(0)}),
        ("fla_chunk_t63", {"cp_context": object()}),
        ("fla_chunk_t63", {"gk": torch.ones(1)}),
    ],
)
def test_unsupported_arguments_raise(name, change):
    function, arguments = case(name)
    with pytest.raises(NotImplementedError, match=next(iter(change))):
        function(**arguments | change)


def test_vllm_conv_without_indices_or_a_null_block(backend):
    x, weight, states = torch.randn(5, 8).T, torch.randn(8, 4), torch.full((2, 8, 3), torch.nan)
    want = [resolve("causal_conv1d.causal_conv1d_fn")(part[None], weight)[0] for part in x.split([2, 3], 1)]
    assert_close(
        resolve(f"{CONV}.causal_conv1d_fn")(x, weight, None, states, ints(0, 2, 5), activation=None),
        torch.cat(want, 1),
    )
    assert torch.equal(states[1], x[:, 2:]) and not states[0, :, 0].any()

    new, update = torch.randn(1, 8), resolve(f"{CONV}.causal_conv1d_update")
    update(new.clone(), states, weight, conv_state_indices=ints(0))
    assert torch.equal(states[0, :, 2], x[:, 1])
    update(new.clone(), states, weight, conv_state_indices=ints(0), null_block_id=None)
    assert torch.equal(states[0, :, 2], new[0])


@pytest.mark.parametrize("module", [CONV, ASCEND])
def test_speculation_equals_plain_decoding_of_the_accepted_tokens(module, backend):
    weight, state, kept, accepted = torch.randn(8, 4), torch.zeros(2, 8, 5), torch.zeros(0, 8), 1
    for accepting in (2, 1, 3, 3, 1):
        drafts = torch.randn(3, 8)
        got = resolve(f"{module}.causal_conv1d_update")(
            drafts.clone(), state, weight, None, None, ints(1), ints(accepted), ints(0, 3), max_query_len=3
        )
        want = resolve("causal_conv1d.causal_conv1d_fn")(torch.cat([kept, drafts]).T[None], weight)[0].T[-3:]
        assert_close(got, want)
        kept, accepted = torch.cat([kept, drafts[:accepting]]), accepting


@pytest.mark.parametrize(
    ("name", "argument", "change"),
    [
        # LFM2's and Mamba's layers pass a table of slots.
        ("vllm_update_decode", "conv_state_indices", lambda x: x[:, None]),
        ("ascend_update_decode", "conv_state_indices", lambda x: x[:, None]),
        ("vllm_update_spec", "conv_state_indices", lambda x: torch.stack([x, x.flip(0)], 1)),
        # Qwen's passes the slots of the batch's prefills too, and tensors that are padded for a graph.
        ("vllm_update_spec", "query_start_loc", lambda x: torch.cat([x, x[-1:]])),
        ("vllm_update_spec", "num_accepted_tokens", lambda x: torch.cat([x, ints(1)])),
        ("vllm_sigmoid_decode", "ssm_state_indices", lambda x: torch.cat([x, x])),
        ("vllm_recurrent_spec", "ssm_state_indices", lambda x: torch.cat([x, x * 0])),
        ("vllm_recurrent_spec", "num_accepted_tokens", lambda x: torch.cat([x, ints(1)])),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_indices_as_vllm_layers_pass_them(name, argument, change, backend):
    (function, plain), (_, given) = case(name), case(name)
    assert_close(
        function(**given | {argument: change(given[argument])}),
        function(**plain),
        atol=0,
        rtol=0,
        equal_nan=True,
    )
    assert all(same(given[key], value) for key, value in plain.items() if isinstance(value, torch.Tensor))


def test_ascend_conveniences(backend):
    function, arguments = case("ascend_fn")
    want = function(**case("ascend_fn")[1], metadata=object())
    assert_close(function(**arguments | {"x": arguments["x"].T[:, None]}), want)

    update, state, x = (
        resolve(f"{ASCEND}.causal_conv1d_update"),
        torch.randn(2, 3, 8),
        torch.randn(2, 8).half(),
    )
    before = state.clone()
    out = update(x, state, torch.randn(4, 8).half(), None, True, num_accepted_tokens=ints(0, 1))
    assert out.dtype == torch.half and torch.equal(out[0], x[0]) and torch.equal(state[0], before[0])
    assert torch.equal(state[1], torch.cat([before[1, 1:], x[1:]]))


def test_varlen_states():
    x = torch.randn(7, 4)
    states = resolve("causal_conv1d.causal_conv1d_varlen.causal_conv1d_varlen_states")(x, ints(0, 2, 2, 7), 3)
    assert torch.equal(states, torch.stack([F.pad(x[:2].T, (1, 0)), torch.zeros(4, 3), x[4:].T]))


@pytest.mark.filterwarnings("ignore:transpose_state_layout")
def test_fla_options(backend):
    q, k, v, g, beta = tokens(2, 9)
    want, state = fla_chunk(q, k, v, g, beta, output_final_state=True, use_cache=True)
    got, turned = fla_recurrent(
        q, k, v, gk=g[..., None].expand_as(k), beta=beta, output_final_state=True, transpose_state_layout=True
    )
    assert_close((got, turned.mT), (want, state))
    out, kept = fla_chunk(
        *(x[:, :0] for x in (q, k, v, g, beta)), initial_state=state, output_final_state=True
    )
    assert out.shape == (2, 0, 2, 16) and torch.equal(kept, state) and kept.data_ptr() != state.data_ptr()


@pytest.mark.parametrize("packed", [False, True])
def test_vllm_checkpoints(packed, backend):
    chunk, tensors, first = (
        resolve(f"{FLA}.chunk_gated_delta_rule"),
        tokens(3, 130),
        torch.randn(3, 2, 16, 16),
    )
    given = [x.flatten(0, 1)[None] for x in tensors] if packed else tensors
    saved, options = (
        torch.zeros_like(first),
        {"initial_state": first, "cu_seqlens": ints(0, 130, 260, 390) if packed else None},
    )
    out, _ = chunk(*given, **options, checkpoint_state=saved, checkpoint_offsets=ints(128, 70, 192))
    assert torch.equal(out, chunk(*given, **options)[0]) and not saved[1:].any()
    assert_close(
        saved[0], chunk(*(x[:, :128] for x in tensors), initial_state=first, output_final_state=True)[1][0]
    )


def test_vllm_kda_gates_and_no_indices(backend):
    (q, k, v, _, _), pool = tokens(3, 1), torch.randn(3, 2, 16, 16)
    A_log, a, b, dt_bias = torch.randn(2), torch.randn(3, 32), torch.randn(3, 2), torch.randn(32)
    gk = -A_log.exp()[:, None] * F.softplus(a + dt_bias).view(3, 1, 2, 16)
    want = fla_recurrent(
        q,
        k,
        v,
        gk=gk,
        beta=2 * b.sigmoid()[:, None],
        initial_state=pool,
        output_final_state=True,
        state_v_first=True,
    )
    update = resolve(f"{FLA}.fused_sigmoid_gating_delta_rule_update")
    assert_close(update(A_log, a, b, dt_bias, q, k, v, initial_state=pool, is_kda=True, beta_scale=2), want)


def test_norm_modules(backend):
    x, z = torch.randn(2, 3, 16)
    fused, grouped = resolve("fla.modules.FusedRMSNormGated")(16), resolve(f"{FLA}.RMSNormGated")(16)
    for module in (fused, grouped):
        module.load_state_dict({"weight": torch.arange(16.0)})
    with torch.no_grad():
        y, total = fused(x.half(), z, prenorm=True, residual_in_fp32=True)
        assert (y.dtype, total.dtype) == (torch.half, torch.float32)
        assert_close(fused(x, z), F.rms_norm(x, [16], fused.weight, 1e-5) * F.silu(z))
        assert_close(grouped(x, z), F.rms_norm(x * F.silu(z), [16], fused.weight, 1e-5))
        got = resolve("fla.modules.layernorm_gated.LayerNormFn").apply(x, fused.weight, z[0], z)
        assert_close(got, F.layer_norm(x, [16], fused.weight, z[0], 1e-6) * F.silu(z))


def _decodes(batch):
    q, k, v, g, beta = tokens(1, batch)
    slots, edges = torch.arange(batch).int(), torch.arange(batch + 1).int()
    pool, conv, weight = torch.randn(2 * batch, 2, 16, 16), torch.randn(batch, 8, 4), torch.randn(8, 4)
    rates, x, out = torch.randn(2), torch.randn(batch, 8), torch.empty(batch, 1, 2, 16)
    qkv, table, ones = torch.randn(batch, 96), torch.arange(2 * batch).view(batch, 2), torch.ones_like(slots)
    return {
        "causal_conv1d.causal_conv1d_update": (x, conv, weight, None, "silu", None, slots),
        f"{CONV}.causal_conv1d_update": (x, conv, weight, None, "silu", slots, ones, edges),
        f"{ASCEND}.causal_conv1d_update": (x, conv, weight, None, "silu", slots),
        f"{FLA}.fused_recurrent_gated_delta_rule": (q, k, v, g, beta, None, pool, True, edges, slots),
        f"{FLA}.fused_sigmoid_gating_delta_rule_update": (
            rates, g[0], beta[0], rates, q, k, v, 1, 20, None, pool, True, edges, table, ones,
        ),
        f"{FLA}.fused_recurrent_gated_delta_rule_packed_decode": (qkv, g[0], beta[0], rates, rates, 1.0, pool, out, slots),
        "fla.ops.fused_recurrent_gated_delta_rule": tuple(x[0, :, None] for x in (q, k, v, g)),
    }  # fmt: skip


class Counting(TorchFunctionMode):
    count = 0

    def __torch_function__(self, function, types, args=(), kwargs=None):
        self.count += 1
        return function(*args, **kwargs or {})


@pytest.mark.parametrize("device", ["cpu", "meta"])
@pytest.mark.parametrize("name", list(_decodes(1)))
def test_portable_decoding_makes_no_more_calls_for_a_larger_batch(name, device, monkeypatch):
    monkeypatch.setattr("offroad.base.options.backend", "portable")
    counts = []
    for batch in (2, 9, 300):
        function, arguments = (
            resolve(name),
            [x.to(device) if isinstance(x, torch.Tensor) else x for x in _decodes(batch)[name]],
        )
        with Counting() as mode:
            function(*arguments)
        counts.append(mode.count)
    assert counts[0] == counts[1] == counts[2] > 0
