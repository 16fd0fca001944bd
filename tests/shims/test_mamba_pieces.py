"""Mamba-3, the stages of Mamba-2's scan, a complex A, and the plain references of Mamba and causal-conv1d."""

import math
from itertools import pairwise
from types import SimpleNamespace

import pytest
import torch
from support.oracles import close, randomise, rms
from torch.nn.functional import linear, silu, softplus
from torch.testing import assert_close

import offroad


def find(name):
    return offroad.resolve(f"mamba_ssm.{name}")


def mamba3(layer, u):
    """One sequence, token by token in float64, with each pair of channels as a complex number."""
    heads, rank, groups, size = layer.nheads, layer.mimo_rank, layer.num_bc_heads, layer.d_state
    p = {name: value.double() for name, value in layer.named_parameters()}
    widths = [layer.d_inner] * 2 + [rank * groups * size] * 2 + [heads] * 3 + [layer.num_rope_angles]
    to_x, to_z, to_out = (p.get(f"mimo_{name}", torch.ones(1).double()) for name in "xzo")
    turn, state, before, rows = torch.zeros(heads, 1, size // 2).double(), 0, 0, []

    def turned(raw, name):
        x = rms(raw.view(rank, groups, size), p[f"{name}_norm.weight"])
        x = x.repeat_interleave(heads // groups, 1).transpose(0, 1) + p[f"{name}_bias"]
        x = torch.complex(*(x.chunk(2, -1) if layer.is_mimo else (x[..., ::2], x[..., 1::2])))
        return torch.view_as_real(x * (1j * turn).exp()).flatten(-2)

    for token in linear(u.double(), p["in_proj.weight"]):
        z, x, B, C, dt, A, trap, angles = token.split(widths)
        dt, trap = softplus(dt + p["dt_bias"])[:, None, None], trap.sigmoid()[:, None, None]
        turn[..., : len(angles)] += math.pi * angles.tanh() * dt
        decay = (-softplus(A).clamp(min=1e-4)[:, None, None] * dt).exp()
        x, z = x.view(heads, 1, -1) * to_x, z.view(heads, 1, -1) * to_z
        now = turned(B, "B").mT @ x
        state, before = decay * state + dt * ((1 - trap) * decay * before + trap * now), now
        y = turned(C, "C") @ state + p["D"][:, None, None] * x
        y = rms(y, p["norm.weight"].view(heads, 1, -1)) if layer.is_outproj_norm else y
        rows.append((y * silu(z) * to_out).sum(1).flatten())
    return linear(torch.stack(rows), p["out_proj.weight"])


@pytest.mark.parametrize(
    "options",
    [{}, {"is_outproj_norm": True, "rope_fraction": 1.0}, {"is_mimo": True, "mimo_rank": 3, "ngroups": 2}],
)
@torch.no_grad()
def test_mamba3_whole_packed_and_decoded(options):
    layer, u = (
        randomise(find("Mamba3")(8, 8, headdim=4, layer_idx=0, dt_max=1.0, **options)),
        torch.randn(2, 11, 8),
    )
    want = torch.stack([mamba3(layer, row) for row in u])
    close(layer(u), want)
    params, packed = (
        SimpleNamespace(seqlen_offset=0, max_seqlen=11, key_value_memory_dict={}),
        [u[0, :3], u[1, :7]],
    )
    out = layer(torch.cat(packed)[None], cu_seqlens=torch.tensor([0, 3, 10]), inference_params=params)
    close(out[0], torch.cat([want[0, :3], want[1, :7]]))
    params.seqlen_offset = 1
    for step in range(3):
        places = [0, 1], [3 + step, 7 + step]
        close(layer(u[places][:, None], inference_params=params)[:, 0], want[places])


def _scan_inputs(rank):
    (Q, K), (V, Z) = torch.randn(2, 2, 6, rank, 1, 8), torch.randn(2, 2, 6, 2, 4)
    DT, Trap, biases = torch.rand(2, 2, 6), torch.randn(2, 2, 6), torch.randn(2, 2, rank, 8)
    return Q, K, V, -DT * 0.7, DT, Trap, *biases, torch.randn(2, 6, 2, 2), torch.randn(2), Z


def test_mamba3_steps_continue_the_scan():
    Q, K, V, ADT, DT, Trap, Q_bias, K_bias, Angles, D, Z = (x.bfloat16().float() for x in _scan_inputs(1))

    def arguments(t):
        by_token, by_head = (Q[:, t, 0], K[:, t, 0], V[:, t]), (x[..., t] for x in (ADT, DT, Trap))
        return *by_token, *by_head, Q_bias[:, 0], K_bias[:, 0], Angles[:, t], D, Z[:, t]

    scan = find("ops.triton.mamba3.mamba3_siso_combined.mamba3_siso_combined")
    want, *final = scan(*arguments(slice(6)), return_final_states=True)
    _, *states = scan(*arguments(slice(4)), return_final_states=True)
    assert want.dtype == torch.bfloat16
    for t in (4, 5):
        y, states = find("ops.triton.mamba3.mamba3_siso_step.mamba3_siso_step")(*arguments(t), states)
        close(y, want[:, t], 4e-3)
    for pair in zip(states, final, strict=True):
        close(*pair)


def test_mamba3_with_ranks_by_its_two_decoding_kernels():
    Q, K, V, ADT, DT, Trap, Q_bias, K_bias, Angles, D, Z = inputs = _scan_inputs(3)
    weights = torch.randn(3, 2, 3, 4)
    want = find("ops.tilelang.mamba3.mamba3_mimo.mamba3_mimo")(
        *inputs[:8], *weights, Angles, D, Z, 8, 4, V.dtype
    )
    angle, state, k, v = (
        torch.zeros(2, 2, 2),
        torch.zeros(2, 2, 4, 8),
        torch.zeros(2, 3, 2, 8),
        torch.zeros(2, 2, 4),
    )
    to_x, to_z, to_out = weights.transpose(1, 2)
    for t in range(6):
        C, B, angle = find("ops.triton.mamba3.mamba3_mimo_rotary_step.apply_rotary_qk_inference_fwd")(
            Q[:, t].expand_as(k), K[:, t].expand_as(k), angle, Angles[:, t], DT[..., t], Q_bias.transpose(0, 1),
            K_bias.transpose(0, 1), rotate_pairwise=False,
        )  # fmt: skip
        find("ops.cute.mamba3.mamba3_step_fn.mamba3_step_fn")(
            state, k, v, (ADT / DT)[..., t], B, C, D, V[:, t], DT[..., t], Trap[..., t].sigmoid(), to_x, to_out,
            out=(y := torch.empty_like(v)), z=Z[:, t], zproj=to_z,
        )  # fmt: skip
        close(y, want[:, t])
        k, v = B, V[:, t]


def _ssd_inputs(batch=2):
    (x, z), (B, C) = torch.randn(2, batch, 21, 4, 3), torch.randn(2, batch, 21, 2, 5)
    return x, torch.rand(batch, 21, 4), -torch.rand(4), B, C, torch.randn(4, 3), z


@pytest.mark.parametrize("end", ["", "_ref"])
def test_the_three_stages_make_the_scan(end):
    x, dt, A, B, C, D, z = _ssd_inputs()
    want = find("ops.triton.ssd_combined.mamba_chunk_scan")(x, dt, A, B, C, 8, D, z)
    sums, steps = find("ops.triton.ssd_chunk_state._chunk_cumsum_fwd")(dt, A, 8)
    states = find(f"ops.triton.ssd_chunk_state.chunk_state{end}")(B, x, steps, sums)
    starts, _ = find(f"ops.triton.ssd_state_passing.state_passing{end}")(states.flatten(3), sums[..., -1])
    close(
        find(f"ops.triton.ssd_chunk_scan.chunk_scan{end}")(
            B, C, x, steps, sums, starts.view(states.shape), D, z
        ),
        want,
    )


def test_the_stages_keep_packed_sequences_apart():
    (x, dt, A, B, C, _, _), edges = _ssd_inputs(1), torch.tensor([0, 3, 18, 21])
    ids = torch.repeat_interleave(edges.diff())[None]
    _, want = find("ops.triton.ssd_combined.mamba_chunk_scan_combined")(
        x, dt, A, B, C, 8, seq_idx=ids, cu_seqlens=edges, return_varlen_states=True
    )
    sums, steps = find("ops.triton.ssd_chunk_state._chunk_cumsum_fwd")(dt, A, 8)
    states = find("ops.triton.ssd_chunk_state._chunk_state_fwd")(B, x, steps, sums, ids)
    starts, _ = find("ops.triton.ssd_state_passing._state_passing_fwd")(
        states.flatten(3), sums[..., -1], None, ids, 8
    )
    varlen = find("ops.triton.ssd_chunk_state.chunk_state_varlen")
    close(varlen(B[0], x[0], steps[0], sums[0], edges, starts.view(states.shape)[0]), want)


def test_the_references_of_mamba2_are_plain_torch(calls):
    (x, dt, A, B, C, D, z), state = _ssd_inputs(), torch.randn(2, 4, 3, 5)
    mixer = torch.randn(2, 21, 38), torch.randn(22, 4), None, torch.randn(4), A, D, 8
    options = {
        "rmsnorm_weight": torch.randn(12),
        "outproj_weight": torch.randn(7, 12),
        "dt_limit": (0.1, 0.9),
    }
    wide = [each.repeat_interleave(2, 2) for each in (B, C)]
    got = (
        find("ops.triton.ssd_combined.ssd_chunk_scan_combined_ref")(x, dt, A, B, C, 8, D, z, A, True),
        find("modules.ssd_minimal.ssd_minimal_discrete")(x * dt[..., None], A * dt, *wide, 7, state[:, None]),
        find("ops.triton.ssd_combined.mamba_split_conv1d_scan_ref")(*mixer, **options),
    )
    assert not calls()
    scan = find("ops.triton.ssd_combined.mamba_chunk_scan_combined")
    want = (
        scan(x, dt, A, B, C, 8, D, z, A, dt_softplus=True),
        scan(x, dt, A, B, C, 8, initial_states=state, return_final_states=True),
        find("ops.triton.ssd_combined.mamba_split_conv1d_scan_combined")(*mixer, **options),
    )
    assert_close(got, want, atol=1e-4, rtol=1e-4)


def test_the_references_of_the_norms_are_plain_torch(calls):
    (x, other, residual), (weight, bias) = torch.randn(3, 5, 8), torch.randn(2, 8)
    added = {"residual": residual, "x1": other, "weight1": bias, "prenorm": True}
    forms = (
        ("layer_norm.layer_norm_ref", "layer_norm.layer_norm_fn", added),
        ("layer_norm.rms_norm_ref", "layer_norm.rms_norm_fn", added),
        ("layernorm_gated.rms_norm_ref", "layernorm_gated.rmsnorm_fn", {"z": other, "group_size": 4}),
        (
            "layernorm_gated.rms_norm_ref",
            "layernorm_gated.rmsnorm_fn",
            {"z": other, "norm_before_gate": False},
        ),
    )
    got = [find(f"ops.triton.{name}")(x, weight, bias, **options) for name, _, options in forms]
    assert not calls()
    assert_close(got, [find(f"ops.triton.{name}")(x, weight, bias, **options) for _, name, options in forms])


def test_the_references_of_the_conv_are_plain_torch(calls):
    x, weight, bias, state = torch.randn(2, 3, 5), torch.randn(3, 4), torch.randn(3), torch.randn(2, 3, 8)
    ids = torch.tensor([[0, 0, 1, 1, 1], [2, 2, 2, 3, -1]], dtype=torch.int32)

    def results(whole, end):
        conv = offroad.resolve(f"causal_conv1d.causal_conv1d_interface.causal_conv1d{whole}")
        update = offroad.resolve(f"causal_conv1d.causal_conv1d_interface.causal_conv1d_update{end}")
        tails = offroad.resolve(f"causal_conv1d.causal_conv1d_varlen.causal_conv1d_varlen_states{end}")
        shifted, ring = state.clone(), state.clone()
        return (
            conv(x, weight, bias, initial_states=state[..., :3], return_final_states=True, activation="silu"),
            conv(x, weight, bias, seq_idx=ids), update(x[..., 0], shifted, weight, bias), shifted,
            update(x, ring, weight, None, "silu", ids[:, 3] * 2), ring, tails(x[0].T, torch.tensor([0, 1, 1, 5]), 3),
        )  # fmt: skip

    got = results("_ref", "_ref")
    assert not calls()
    assert_close(got, results("_fn", ""))


@pytest.mark.parametrize("name", ["selective_scan_fn", "selective_scan_ref"])
def test_a_complex_A(name):
    (u, z), delta, pairs = torch.randn(2, 1, 4, 37), torch.rand(1, 4, 37), torch.randn(1, 2, 3, 74)
    A, C = torch.complex(-torch.rand(4, 3), torch.randn(4, 3)), torch.randn(4, 3, dtype=torch.complex64)
    B = torch.view_as_complex(pairs[0].double().unflatten(2, (-1, 2))).repeat_interleave(2, 0)
    edges = delta[0].double().cumsum(1)[:, None] * A[..., None]
    states = edges.exp() * ((-edges).exp() * B * (delta * u)[0, :, None]).cumsum(2)
    y, state = find(f"ops.selective_scan_interface.{name}")(
        u, delta, A, pairs, C, z=z, return_last_state=True
    )
    close(y[0], 2 * (states * C[..., None]).sum(1).real * silu(z[0]))
    close(torch.view_as_real(state[0]), torch.view_as_real(states[..., -1]))


def test_small_helpers():
    x = torch.randn(3, 8)
    close(find("ops.triton.k_activations.swiglu")(x), silu(x[:, :4]) * x[:, 4:])
    for name in ("segsum", "segsum_unstable"):
        sums = find(f"modules.ssd_minimal.{name}")(x)
        close(sums[:, 5, 2], x[:, 3:6].sum(1))
        assert all(sums[0, i, j] == -math.inf for i, j in pairwise(range(8)))
