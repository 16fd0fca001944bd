"""The portable back ends on the emulated device, where any host sync is a failure."""

import pytest
import torch
import torch.nn.functional as F
from support import golden, npu
from support.ops import ints, mismatch_on_sample, parts, same

import offroad
from offroad import ops


def on_npu(*tensors):
    return [tensor.to("npu") for tensor in tensors]


@pytest.mark.parametrize(
    "fault",
    [
        lambda x: x.sum().item(),
        lambda x: x.tolist(),
        lambda x: x.cpu(),
        lambda x: bool((x > 0).any()),
        lambda x: x[x > 0],
        lambda x: x.nonzero(),
        lambda x: x[0, 0].repeat_interleave(x[0, 0].long()),
        lambda x: x.double(),
        lambda x: torch.complex(x, x),
        lambda x: x + torch.ones(4),
        lambda x: F.interpolate(x, scale_factor=0.5, mode="linear"),
        lambda x: F.scaled_dot_product_attention(x, x, x, x[:, :1] > 0),
    ],
)
def test_the_emulation_catches(fault):
    with pytest.raises(npu.Fault):
        npu.without_sync(fault)(torch.ones(1, 4, 4).to("npu"))


def test_only_the_310p_refuses_bf16(chip):
    try:
        torch.ones(2).to("npu").bfloat16()
        refused = False
    except npu.Fault:
        refused = True
    assert refused == (chip == "310P")


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("name", ops._CHECKED)
def test_matches_the_reference(name, chip, mode):
    op, cases, _ = parts(name)
    ran = 0
    for seed in range(60):
        call = cases.sample(seed)
        tensors = [x for x in (*call, *op.empty_results(call)) if isinstance(x, torch.Tensor)]
        if all(x.dtype not in npu.refused_dtypes for x in tensors):
            with mode():
                assert mismatch_on_sample(name, seed, "npu", npu.without_sync) is None
            ran += 1
    assert ran > 10


SCANS = [
    path
    for path in golden.cases("layers")
    if path.stem.startswith(("scan", "ssd", "split", "update", "inner"))
]


@pytest.mark.parametrize(
    "path", golden.cases("attention") + golden.cases("recurrent") + SCANS, ids=lambda path: path.stem
)
def test_golden(path, calls):
    golden.check(path, "npu", lambda name: npu.without_sync(offroad.resolve(name)))
    assert {row["device"] for row in offroad.report()["calls"]} <= {"npu"}


@pytest.mark.parametrize(
    "bad",
    [
        {"cache_seqlens": [0, -1]},
        {"cache_seqlens": [0, 4]},
        {"cache_seqlens": [0, 99]},
        {"cache_batch_idx": [0, -1]},
        {"cache_batch_idx": [0, 2]},
        {"cache_leftpad": [0, 9]},
        {"block_table": [[0], [-1]]},
        {"block_table": [[0], [2]]},
    ],
    ids=str,
)
@pytest.mark.parametrize("alone", [False, True])
def test_an_out_of_range_row_writes_nothing(bad, alone):
    """Row 0 writes slot 0, which is where a clamped index would land."""
    rows = slice(1, 2) if alone else slice(2)
    (q, k, v), caches = torch.randn(3, 2, 1, 2, 8), torch.randn(2, 2, 4, 2, 8)
    indices = {
        name: ints(*values)[rows].to("npu") for name, values in ({"cache_seqlens": [0, 0]} | bad).items()
    }
    k_cache, v_cache = on_npu(*caches)
    function = npu.without_sync(offroad.resolve("flash_attn.flash_attn_with_kvcache"))
    out = function(q[rows].to("npu"), k_cache, v_cache, *on_npu(k[rows], v[rows]), **indices).cpu()
    if not alone:
        caches[0, 0, 0], caches[1, 0, 0] = k[0, 0], v[0, 0]
        torch.testing.assert_close(out[0], v[0])
    assert same(k_cache, caches[0]) and same(v_cache, caches[1])
    assert out[-1].isnan().all()


@pytest.mark.parametrize(
    ("case", "argument", "bad", "pool"),
    [
        ("pkg_update_indices", "conv_state_indices", [3, 0, -1, 5], "conv_state"),
        ("vllm_update_spec", "num_accepted_tokens", [1, 2, 3, 9], "conv_state"),
        ("vllm_packed_decode", "ssm_state_indices", [2, 0, 4, -1, 6], "initial_state"),
        ("vllm_sigmoid_spec", "num_accepted_tokens", [3, 4], "initial_state"),
    ],
)
def test_an_out_of_range_recurrent_row_writes_nothing(case, argument, bad, pool):
    """The last row is the bad one. The pool must end as if that row had been padding."""
    path = golden.ROOT / f"recurrent/{case}.safetensors"
    (metadata, _, padded), (_, _, spoiled) = golden.load(path), golden.load(path, "npu")
    function = offroad.resolve(metadata["call"])
    next(value for name, value in padded.items() if name.endswith("indices"))[-1] = -1
    function(**padded)
    result = npu.without_sync(function)(**spoiled | {argument: ints(*bad).to("npu")})
    out = (result[0] if isinstance(result, tuple) else result).cpu().flatten()
    torch.testing.assert_close(spoiled[pool].cpu(), padded[pool])
    assert out[-1].isnan() and out[0].isfinite()


def test_an_out_of_range_scan_row_writes_nothing():
    update = offroad.resolve("mamba_ssm.ops.triton.selective_state_update.selective_state_update")
    state, inputs = torch.randn(2, 4, 3), [*torch.rand(2, 2, 4), -torch.rand(4, 3), *torch.randn(2, 2, 3)]
    pool, slots = on_npu(state, ints(0, 2))
    out = npu.without_sync(update)(pool, *on_npu(*inputs), state_batch_indices=slots).cpu()
    want = update(state, *inputs, state_batch_indices=ints(0, -1))
    torch.testing.assert_close((out[0], pool.cpu()), (want[0], state))
    assert out[1].isnan().all()
