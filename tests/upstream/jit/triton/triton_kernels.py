"""A program with Triton kernels of its own. test_triton.py runs each `check_` function under offroad."""

import os
import sys

import pytest
import torch
import triton
import triton.language as tl
from torch.testing import assert_close
from triton.language.extra import libdevice
from triton.language.extra.cuda.libdevice import fast_expf

import offroad

# As in Triton's tutorials.
DEVICE = triton.runtime.driver.active.get_active_torch_device()
IS_CUDA = triton.runtime.driver.active.get_current_target().backend == "cuda"
PROCESSORS = triton.runtime.driver.active.utils.get_device_properties(0)["multiprocessor_count"]

exp = tl.exp
TWO = tl.constexpr(2)


def same(got, want):
    assert_close(got, want, rtol=0, atol=0, equal_nan=True)


def each(function, *inputs, dtype=None):
    """Applies a device function to blocks."""

    @triton.jit
    def kernel(out, x, y, N: tl.constexpr):
        i = tl.arange(0, N)
        tl.store(out + i, function(tl.load(x + i), tl.load(y + i)))

    out = torch.empty_like(inputs[0], dtype=dtype)
    kernel[(1,)](out, inputs[0], inputs[-1], len(out))
    return out


@triton.jit
def first(x, y):
    return x


def check_casts_round_to_nearest():
    edges = [1 + 2**-8, 1 + 3 * 2**-8, 2 - 2**-9, 3.4e38, 1e-40, -0.0, float("inf"), float("nan")]
    x = torch.cat([torch.randn(1016), torch.tensor(edges)])
    for source in (x, x.half(), x[:512].double(), torch.arange(-512, 512, dtype=torch.int32)):
        same(each(first, source, dtype=torch.bfloat16), source.bfloat16())
    for dtype in (torch.float32, torch.float16):
        same(each(first, x.bfloat16(), dtype=dtype), x.bfloat16().to(dtype))
    fp8 = each(first, x[:512] * 200, dtype=torch.float8_e4m3fn)
    same(each(first, fp8, dtype=torch.float32), (x[:512] * 200).clamp(-448, 448).to(fp8.dtype).float())


def check_bf16_arithmetic():
    @triton.jit
    def mixed(x, y):
        return tl.where(x < y, -(x * y) + x, tl.maximum(tl.abs(x) - y, y)) * 0.5

    @triton.jit
    def folded(x, y):
        return tl.cumsum(x, 0) + tl.max(y, 0).to(x.dtype) + x.sum(0)

    @triton.jit
    def fused(x, y):
        return tl.fma(x, y, x)

    x, y = torch.randn(2, 64).bfloat16()
    same(each(mixed, x, y), torch.where(x < y, -(x * y) + x, torch.maximum(x.abs() - y, y)) * 0.5)
    same(each(fused, x, y), (x.double() * y + x).bfloat16())
    assert_close(each(folded, x, y).float(), x.float().cumsum(0) + y.max() + x.sum(), atol=0.15, rtol=0)


def check_bf16_atomics():
    @triton.jit
    def count(out):
        tl.atomic_add(out + tl.arange(0, 8) % 2, tl.full([8], 1.5, tl.bfloat16))

    out = torch.ones(2).bfloat16()
    count[(3,)](out)
    assert out.tolist() == [19, 19]


@triton.autotune([triton.Config({"B": b}, num_warps=4) for b in (16, 32)], key=["K"], cache_results=True)
@triton.heuristics({"EVEN": lambda args: args["a"].shape[1] % args["B"] == 0})
@triton.jit
def matmul(a, b, out, M, K, scale, B: tl.constexpr, EVEN: tl.constexpr):
    rows, lanes = tl.program_id(0) * B + tl.arange(0, B), tl.arange(0, B)
    total = tl.zeros([B, B], tl.float32)
    for k in tl.range(0, K, B, num_stages=2):
        inner = k.to(tl.int64) + lanes
        x = tl.load(a + rows[:, None] * K + inner, mask=(rows[:, None] < M) & (inner < K) & (k < K), other=0)
        y = tl.load(b + inner[:, None] * 16 + lanes, mask=(inner[:, None] < K) and (lanes < 16), other=0)
        total = tl.dot(x, y, total)
    tl.static_assert(not EVEN)
    tl.store(out + rows[:, None] * 16 + lanes, total * scale.to(tl.float32), mask=rows[:, None] < M)


def check_tuned_matmul():
    assert DEVICE.type == "cpu" and IS_CUDA and PROCESSORS
    for dtype in (torch.bfloat16, torch.float16, torch.float32):
        a, b = (torch.randn(shape, device="cuda", dtype=dtype) for shape in ((20, 40), (40, 16)))
        out = torch.empty(20, 16, device="cuda")
        matmul[lambda meta: [triton.cdiv(meta["a"].shape[0], meta["B"])]](a, b, out, 20, 40, 0.3)
        assert_close(out, (a.double() @ b.double() * 0.3).float())
    rows = {row["target"]: row["reason"] for row in offroad.report()["patches"]}
    assert ("slow" if os.environ.get("CXX") or os.environ.get("TRITON_INTERPRET") else "compiled") in rows[
        "redirect.triton.matmul"
    ]


def check_python_means_what_the_compiler_means():
    @triton.jit
    def logic(x, y):
        return tl.where((x > 0 and not y > 0) or -1 < x < y, TWO * max(x, y), min(x, 0.25))

    x, y = torch.randn(2, 64)
    chosen = ((x > 0) & ~(y > 0)) | ((x > -1) & (x < y))
    same(each(logic, x, y), torch.where(chosen, 2 * x.maximum(y), x.clamp(max=0.25)))
    assert "np" not in globals()


def check_libdevice_and_aliases():
    @triton.jit
    def maths(x, y):
        return libdevice.tanh(x) + fast_expf(y) + exp(x) + libdevice.pow(y, 2.0) + libdevice.round(x * 2)

    x, y = torch.randn(2, 64)
    assert_close(each(maths, x, y), x.tanh() + y.exp() + x.exp() + y * y + (x * 2).round())


def check_library_functions():
    @triton.jit
    def larger(a, b):
        return max(a, b)

    @triton.jit
    def library(x, y):
        return (
            tl.sort(x) + tl.softmax(y) + tl.argmax(x, 0) + tl.associative_scan(y, 0, larger) + tl.flip(x, 0)
        )

    x, y = torch.randn(2, 16)
    assert_close(each(library, x, y), x.sort()[0] + y.softmax(0) + x.argmax() + y.cummax(0)[0] + x.flip(0))


def check_the_programs_own_folds():
    @triton.jit
    def chain(a, b, c, d):
        return a * c, b * c + d

    @triton.jit
    def branching(a, b):
        if a > b:
            return a
        return b

    @triton.jit
    def folds(x, y):
        x, y = x.reshape(2, 8), y.reshape(2, 8)
        _, backward = tl.associative_scan((x, y), 1, chain, reverse=True)
        _, last = tl.reduce((x, y), -1, chain, keep_dims=True)
        return tl.ravel(backward + last + tl.reduce(x, 0, branching))

    x, y = torch.randn(2, 2, 8)
    backward, last = y.clone(), y[:, :1]
    for t in range(1, 8):
        backward[:, -t - 1] += backward[:, -t] * x[:, -t - 1]
        last = last * x[:, t, None] + y[:, t, None]
    assert_close(each(folds, x.flatten(), y.flatten()), (backward + last + x.amax(0)).flatten())


@triton.jit
def double(x, out, N: tl.constexpr):
    tl.store(out + tl.arange(0, N), tl.load(x + tl.arange(0, N)) * 2)


def doubled(x):
    out = torch.empty_like(x)
    double[(1,)](x + 1, out, 8)
    return out - 3


def check_block_pointers():
    @triton.jit
    def transposed(x, out, M, N, PADDING: tl.constexpr):
        source = tl.make_block_ptr(x, (N, M), (1, N), (0, -1), (4, 8), (0, 1))
        to = tl.make_block_ptr(
            out, shape=(N, 7), strides=(8, 1), offsets=(0, 0), block_shape=(4, 8), order=(1, 0)
        )
        for _ in range(0, N, 4):
            block = tl.load(source, boundary_check=(0, 1), padding_option=PADDING)
            tl.store(to, (block * 2).to(to.dtype.element_ty), boundary_check=(0, 1))
            source, to = tl.advance(source, (4, 0)), to.advance([4, 0])

    for dtype, padding, filler in ((torch.float32, "zero", 0), (torch.bfloat16, "nan", torch.nan)):
        x, out = torch.randn(5, 6).to(dtype), torch.ones(8, 8, dtype=dtype)
        want = out.clone()
        want[:6, :7] = torch.nn.functional.pad(x.T * 2, (1, 1), value=filler)
        transposed[(1,)](x, out, 5, 6, padding)
        same(out, want)
    message = ""
    try:
        transposed[(1,)](x, out, 5, 6, "one")
    except (triton.TritonError, ValueError) as error:  # compiled, or interpreted
        message = str(error)
    assert "padding" in message.lower()


def check_tuning_passes_over_a_failed_static_assert():
    @triton.autotune([triton.Config({"B": b}) for b in (16, 8, 4)], key=["N"])
    @triton.jit
    def add(x, N: tl.constexpr, B: tl.constexpr):
        tl.static_assert(B <= N, "too wide")
        tl.store(x, tl.load(x) + B)

    x = torch.zeros(1)
    for width in (4, 16):
        add[(1,)](x, width)
    with pytest.raises(AssertionError, match="too wide"):
        add[(1,)](x, 2)
    assert x.item() == 20


def check_cuda_graph():
    x, graph = torch.zeros(8, device="cuda"), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = doubled(x)
    for _ in range(2):
        x.normal_()
        graph.replay()
        same(out, (x + 1) * 2 - 3)


def check_compile():
    for x in torch.randn(2, 8):
        same(torch.compile(doubled, backend="aot_eager")(x), (x + 1) * 2 - 3)


def check_refusals():
    @triton.jit
    def assembly(x, y):
        return tl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r", [x], tl.float32, True, 1)

    with pytest.raises(NotImplementedError, match="inline assembly"):
        each(assembly, torch.ones(4))
    with pytest.raises(IndexError, match="writes outside"):
        double[(1,)](torch.ones(1 << 16), torch.ones(4), 1 << 16)


def check_libraries_see_the_truth():
    from torch.utils._triton import has_triton

    assert not has_triton() and tl.core.is_builtin(tl.load)
    with pytest.raises(RuntimeError, match="0 active drivers"):
        exec("triton.runtime.driver.active", {"__name__": "vllm.utils", "triton": triton})


if __name__ == "__main__":
    torch.manual_seed(0)
    for name in sys.argv[1:] or [name for name in globals() if name.startswith("check_")]:
        globals()[name]()
        print(name)
