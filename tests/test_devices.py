"""Other devices, as far as a machine without them can go."""

import json
import sys
from contextlib import nullcontext
from unittest.mock import Mock

import pytest
import torch
from support import processes

from offroad.ops.attention import portable, reference, sdpa, triton
from offroad.ops.attention.call import Call
from offroad.speech.replay import Replayed

TRITON = {"PYTHONPATH": processes.UPSTREAM / "triton"}


def test_on_the_emulated_npu():
    files = sorted(processes.ROOT.glob("tests/npu/test_*.py"))
    assert " passed" in processes.run(sys.executable, "-m", "pytest", "-q", *files, cwd=processes.ROOT).stdout


def test_the_gpu_tests_under_the_redirect_and_the_interpreter():
    result = processes.run(
        processes.OFFROAD, "run", "--device", "cpu", "-m", "pytest", "-q", "tests/gpu",
        cwd=processes.ROOT, env=TRITON | {"TRITON_INTERPRET": 1},
    )  # fmt: skip
    assert " passed" in result.stdout and "skipped" not in result.stdout


@pytest.mark.parametrize("window", [{}, {"right": 0}, {"right": 0, "left": 2}], ids=str)
@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
@pytest.mark.parametrize("where", [(0, 0, 2), (1, 0, 0), (1, 0, 2)], ids=["query", "first key", "key"])
@pytest.mark.parametrize("tokens", [5, 40])
def test_fused_attention_neither_hides_nor_spreads_nan(tokens, where, bad, window):
    qkv = torch.randn(3, 1, tokens, 2, 16, generator=torch.Generator().manual_seed(0))
    qkv[(*where, 0, 0)] = bad
    call = Call(*qkv, **window)
    streamed = portable.run(call._replace(return_lse=True))[0]
    torch.testing.assert_close(portable.run(call)[0], streamed, equal_nan=True)
    if bad is torch.nan:
        assert torch.equal(streamed.isnan(), reference.run(call)[0].isnan())


def test_calls_past_a_gpu_kernels_reach_are_declined():
    q = torch.empty(1, 1, 1, 128, device="meta")
    cache = torch.empty(128, 1, 1 << 25, 1, device="meta").permute(1, 2, 3, 0)
    assert "32 bits" in triton.unsupported(Call(q, cache, cache))
    assert sdpa.takes_masks(Call(q, q, q)) and not sdpa.takes_masks(Call(q, q, q[..., :64]))


def test_the_triton_back_end_refuses_a_cpu_without_the_interpreter():
    source = "import flash_attn, torch; flash_attn.flash_attn_func(*torch.ones(3, 1, 1, 1, 8))"
    result = processes.hosted(source, "--backend", "triton", env=TRITON, check=False)
    assert result.returncode == 1 and "it needs a GPU, but the tensors are on cpu" in result.stderr


@pytest.mark.parametrize(
    ("target", "half"),
    [("sm_75", "float16"), ("sm_90", "bfloat16"), ("sm_120", "bfloat16"), ("gfx942", "bfloat16")],
)
def test_the_triton_kernels_compile_within_shared_memory(target, half, tmp_path):
    shapes = [
        f"{half},128,paged decode,packed prefill",
        "float16,256,packed prefill",
        "float32,256,cached decode",
    ]
    script = processes.ROOT / "tests/support/ahead_of_time.py"
    result = processes.run(
        sys.executable, "-P", script, target, *shapes, env=TRITON | {"TRITON_CACHE_DIR": tmp_path}
    )
    found = json.loads(result.stdout)
    assert {row["kernel"] for row in found["kernels"]} == {"locate", "append", "attend", "combine"}
    assert all(row["shared"] <= found["limit"] and row["bytes"] > 0 for row in found["kernels"]), found


def test_graphs_that_share_a_pool_are_captured_on_one_stream(monkeypatch):
    streams = []
    monkeypatch.setattr(torch.cuda, "Stream", object)
    monkeypatch.setattr(torch.cuda, "CUDAGraph", Mock)
    monkeypatch.setattr(
        torch.cuda, "graph", lambda _, pool, stream, **__: nullcontext(streams.append(stream))
    )
    replayed = Replayed(lambda rows, _: rows)
    for size in (1, 1, 2, 2):
        replayed(torch.ones(size), None)
    assert len(streams) == 2 and streams[0] is streams[1]
