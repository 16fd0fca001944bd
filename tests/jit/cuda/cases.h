// Each case is a function of one buffer of 4096 floats, which Python fills and reads. No case needs torch.
#pragma once
#include <cuda_runtime.h>

#include <stdexcept>

#define CASE(name)                                                  \
  static void name##_case(float* x);                                \
  extern "C" __attribute__((visibility("default"))) void name(float* given, char* error) { \
    run_case(name##_case, given, error);                            \
  }                                                                 \
  static void name##_case(float* x)

// A case that is one launch of the kernel whose body follows. `t` is the thread's rank, and `i` its index in the grid.
#define KERNEL(name, ...)                                           \
  __device__ void name##_body(float* x, int t, int i);              \
  __global__ void name##_kernel(float* x) { name##_body(x, threadIdx.x, blockIdx.x * blockDim.x + threadIdx.x); } \
  CASE(name) { name##_kernel<<<__VA_ARGS__>>>(x); }                 \
  __device__ void name##_body(float* x, int t, int i)

inline void run_case(void (*function)(float*), float* given, char* error) {
  float* x;
  cudaMalloc(&x, 4096 * sizeof(float));
  cudaMemcpy(x, given, 4096 * sizeof(float), cudaMemcpyHostToDevice);
  try {
    function(x);
  } catch (const std::exception& raised) {
    strncpy(error, raised.what(), 1000);
  }
  cudaMemcpy(given, x, 4096 * sizeof(float), cudaMemcpyDeviceToHost);
  cudaFree(x);
}
