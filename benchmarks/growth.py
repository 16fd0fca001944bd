"""How time and memory grow when a case is ten times the size. Memory is read from /proc, so this is for Linux."""

import time
from pathlib import Path

import torch

import offroad
from benchmarks import harness
from benchmarks.speech import alone
from offroad.ops.linear import linear

TITLE = "Growth"


def _normal(*shape):
    return torch.randn(*shape, dtype=torch.bfloat16)


def _prefill(n):
    return "flash_attn.flash_attn_func", [_normal(1, n, heads, 128) for heads in (32, 8, 8)], {"causal": True}


def _decode(n):
    return "flash_attn.flash_attn_with_kvcache", [_normal(1, 1, 32, 128), *_normal(2, 1, n, 8, 128)], {}


def _conv(n):
    return (
        "causal_conv1d.causal_conv1d_fn",
        [_normal(1, n, 6144).mT, _normal(6144, 4)],
        {"activation": "silu"},
    )


def _delta_rule(n):
    tensors = [*_normal(3, 1, n, 16, 128), -torch.rand(1, n, 16), torch.rand(1, n, 16)]
    return "fla.ops.gated_delta_rule.chunk_gated_delta_rule", tensors, {"use_qk_l2norm_in_kernel": True}


def _scan(n):
    tensors = [
        _normal(1, n, 24, 64),
        torch.rand(1, n, 24).bfloat16(),
        -torch.rand(24),
        *_normal(2, 1, n, 1, 128),
        256,
    ]
    return "mamba_ssm.ops.triton.ssd_combined.mamba_chunk_scan_combined", tensors, {}


def _linear(n):
    return linear, [_normal(n, 1024), _normal(3584, 1024)], {}


CASES = {
    "attention prefill, tokens": (_prefill, 1024),
    "attention decode, keys": (_decode, 8192),
    "conv prefill, tokens": (_conv, 2048),
    "delta rule prefill, tokens": (_delta_rule, 2048),
    "Mamba-2 scan, tokens": (_scan, 2048),
    "linear, rows": (_linear, 512),
}


@torch.inference_mode()
def _measure(build, size):
    """Seconds, the most memory that the call adds, and the size of its result."""

    def call(function, arguments, options):
        result = (offroad.resolve(function) if isinstance(function, str) else function)(*arguments, **options)
        return (result[0] if isinstance(result, tuple) else result).nbytes / 1e6

    call(*build(64))
    case, times = build(size), []
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    before = harness.memory("VmRSS")
    for _ in range(4):
        start = time.perf_counter()
        result = call(*case)
        times.append(time.perf_counter() - start)
    return min(times), (harness.memory("VmHWM") - before) / 1e6, result


def print_table():
    harness.print_heading(
        f"{TITLE}, in bf16", "case", "size", "ms", "times", "peak MB added", "of which the result"
    )
    for name, (build, size) in CASES.items():
        small, large = (alone(_measure, build, n) for n in (size, 10 * size))
        times = f"{small[0] * 1e3:,.1f} → {large[0] * 1e3:,.1f}"
        memory = (f"{small[i]:.0f} → {large[i]:.0f}" for i in (1, 2))
        harness.print_row(name, f"{size:,} → {10 * size:,}", times, f"{large[0] / small[0]:.1f}", *memory)
