#pragma once
#include <ATen/cuda/CUDAContext.h>
#include <c10/cuda/CUDACachingAllocator.h>
#include <c10/cuda/CUDAGuard.h>
#include <cuda_fp16.h>
#include <torch/csrc/stable/library.h>
#include <torch/csrc/stable/ops.h>
#include <torch/csrc/stable/tensor.h>

#include <ATen/cuda/Atomic.cuh>
#include <ATen/native/cuda/block_reduce.cuh>

#define CHECK_CUDA(x) TORCH_CHECK((x).is_cuda() && x.type().is_cuda() && x.device().type() == at::kCUDA, "not on CUDA")

using Matrix = at::PackedTensorAccessor32<float, 2, at::RestrictPtrTraits>;

__global__ void sum_kernel(const Matrix x, float* sums, at::Half* rows) {
  __shared__ float partial[C10_WARP_SIZE];
  float total = 0;
  for (int i = threadIdx.x; i < x.size(1); i += blockDim.x) total += x[blockIdx.x][i];
  total = at::native::cuda_utils::BlockReduceSum(total, partial);
  if (threadIdx.x == 0) sums[blockIdx.x] = SCALE * total, gpuAtomicAdd(rows, at::Half(static_cast<__half>(at::Half(1))));
}

__global__ void copy_kernel(const float* from, float* to) { to[threadIdx.x] = from[threadIdx.x]; }
