"""The Triton back end with the real Triton, as far as a machine without a GPU can go."""

import json
import sys

import pytest
from support import processes

TRITON = {"PYTHONPATH": processes.UPSTREAM / "triton"}


def test_the_gpu_tests_under_the_redirect_and_the_interpreter():
    result = processes.run(
        processes.OFFROAD, "run", "--device", "cpu", "-m", "pytest", "-q", "tests/gpu",
        cwd=processes.ROOT, env=TRITON | {"TRITON_INTERPRET": 1},
    )  # fmt: skip
    assert " passed" in result.stdout and "skipped" not in result.stdout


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
    if target.startswith("sm_"):  # which is why a prefill goes to SDPA below 8.0
        assert any(row["has_mma"] for row in found["kernels"]) == (target != "sm_75")
