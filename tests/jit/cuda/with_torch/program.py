import contextlib
import signal
import tempfile
from pathlib import Path

import pytest
import torch
from torch.utils.cpp_extension import load_inline

CUDA = r"""
#include "kernels.cuh"

template <typename T>
__global__ void gate_kernel(const T* __restrict__ a, const T* __restrict__ b, T* __restrict__ out, int64_t n) {
  for (int64_t i = blockIdx.x * blockDim.x + threadIdx.x; i < n; i += gridDim.x * blockDim.x)
    out[i] = static_cast<T>(float(a[i]) / (1.0f + __expf(-float(a[i]))) * float(b[i]));
}

torch::Tensor gate(torch::Tensor a, torch::Tensor b) {
  CHECK_CUDA(a);
  TORCH_CHECK(a.get_device() == 0 && b.device().index() == 0);
  TORCH_CHECK(a.sizes() == b.sizes(), "the shapes differ");
  const c10::cuda::CUDAGuard guard(a.device());
  auto out = torch::empty(a.sizes(), torch::dtype(a.scalar_type()).device(torch::kCUDA));
  AT_DISPATCH_FLOATING_TYPES_AND2(at::kHalf, at::kBFloat16, a.type(), "gate", [&] {
    gate_kernel<<<13, 128, 0, at::cuda::getCurrentCUDAStream()>>>(
        a.contiguous().data_ptr<scalar_t>(), (scalar_t*)(b).data_ptr(), out.data<scalar_t>(), a.numel());
  });
  C10_CUDA_KERNEL_LAUNCH_CHECK();
  return out;
}

void copy(torch::Tensor from, torch::Tensor to, int count) {
  copy_kernel<<<1, count>>>(from.data_ptr<float>(), to.data_ptr<float>());
}

at::Tensor sums(const at::Tensor& x, at::Tensor& rows) {
  auto out = at::empty({x.size(0)}, x.options());
  sum_kernel<<<x.size(0), 64>>>(
      x.packed_accessor32<float, 2, at::RestrictPtrTraits>(), out.data_ptr<float>(), rows.data_ptr<at::Half>());
  return out;
}
TORCH_LIBRARY(with_torch, m) { m.def("sums(Tensor x, Tensor(a!) rows) -> Tensor"); }
TORCH_LIBRARY_IMPL(with_torch, CUDA, m) { m.impl("sums", &sums); }

torch::stable::Tensor copied(const torch::stable::Tensor& x) {
  const torch::stable::accelerator::DeviceGuard guard(x.get_device_index());
  void* stream;
  TORCH_ERROR_CODE_CHECK(aoti_torch_get_current_cuda_stream(x.get_device_index(), &stream));
  auto spare = c10::cuda::CUDACachingAllocator::get()->allocate(4 * x.numel());
  auto out = torch::stable::empty_like(x);
  copy_kernel<<<1, x.numel(), 0, (cudaStream_t)stream>>>((float*)x.data_ptr(), (float*)spare.get());
  copy_kernel<<<1, x.numel()>>>((float*)spare.get(), out.mutable_data_ptr<float>());
  STD_CUDA_KERNEL_LAUNCH_CHECK();
  return out;
}
STABLE_TORCH_LIBRARY(stable, m) { m.def("copied(Tensor x) -> Tensor"); }
STABLE_TORCH_LIBRARY_IMPL(stable, CUDA, m) { m.impl("copied", TORCH_BOX(&copied)); }
"""
CPP = "torch::Tensor gate(torch::Tensor, torch::Tensor); void copy(torch::Tensor, torch::Tensor, int);"

with tempfile.TemporaryDirectory() as folder:
    built = load_inline(
        "with_torch",
        CPP,
        CUDA,
        functions=["gate", "copy"],
        build_directory=folder,
        extra_include_paths=[str(Path(__file__).parent)],
        extra_cuda_cflags=["-O3", "-DSCALE=2", "-gencode", "arch=compute_80,code=sm_80"],
    )
assert __import__("with_torch") is built

torch.manual_seed(0)
for dtype in (torch.double, torch.float, torch.half, torch.bfloat16):
    a, b = (
        torch.randn(271, 37, device="cuda", dtype=dtype).T,
        torch.randn(37, 271, device="cuda", dtype=dtype),
    )
    expected = torch.nn.functional.silu(a.float()) * b.float()
    torch.testing.assert_close(
        built.gate(a, b), expected.to(dtype), **{"rtol": 1e-5, "atol": 1e-6} if dtype == torch.double else {}
    )
with pytest.raises(RuntimeError, match="the shapes differ"):
    built.gate(a, b[:1])

x, rows = torch.randn(150, 20).T, torch.zeros(1, dtype=torch.half)
torch.testing.assert_close(torch.ops.with_torch.sums(x, rows), 2 * x.sum(1))
assert rows.item() == 20
assert torch.equal(torch.ops.stable.copied(x[:, 0]), x[:, 0])

source, target = torch.ones(9), torch.zeros(8)
with pytest.raises(RuntimeError, match=r"copy_kernel .* writes 4 bytes out of bounds, at offset 32 "):
    built.copy(source, target, 9)
assert not target.any()

with (
    pytest.raises(RuntimeError, match=r"copy_kernel .* graph cannot capture"),
    torch.cuda.graph(torch.cuda.CUDAGraph()),
):
    built.copy(source, target, 8)

# A signal that arrives during a kernel is not lost.
signal.signal(signal.SIGALRM, signal.default_int_handler)
large = torch.ones(1 << 21)
with pytest.raises(KeyboardInterrupt):
    signal.setitimer(signal.ITIMER_REAL, 0.01)
    for _ in range(100):
        with contextlib.suppress(RuntimeError):
            built.gate(large, large)
