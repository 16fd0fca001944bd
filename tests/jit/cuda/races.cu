#include <cuda_fp16.h>

#include "cases.h"

// These give what a GPU gives.

KERNEL(warp_reduction, 2, 64) {
  __shared__ float s[64];
  s[t] = x[i];
  __syncthreads();
  volatile float* alias = s;
  if (t < 32)
    for (int by = 32; by; by /= 2) alias[t] += alias[t + by];
  if (t == 0) x[128 + blockIdx.x] = alias[0];
}

KERNEL(no_barrier, 2, 256, 1024) {
  extern __shared__ float s[];
  s[t] = x[i];
  x[i] = s[255 - t];
}

KERNEL(reused_tile, 1, 64) {
  __shared__ float s[64];
  for (int row = 0; row < 3; ++row) {
    s[t] = x[row * 64 + t];
    __syncthreads();
    x[row * 64 + t] = s[63 - t];
  }
}

KERNEL(last_lane_broadcasts, 1, 32) {
  __shared__ float s;
  if (t == 31) s = x[t];
  x[t] = s;
}

KERNEL(scan_by_choice, 1, 32) {
  __shared__ float s[32];
  s[t] = x[t];
  for (int by = 1; by < 32; by *= 2) s[t] += t >= by ? s[t - by] : 0;
  x[t] = s[t];
}

KERNEL(uneven_loops, 1, 32) {
  __shared__ float s[32];
  for (int turn = 0; turn < 32 - t; ++turn) {
    if (turn % 2) continue;
    s[t] += 1;
  }
  x[t] = s[31 - t];
}

__device__ void put(float& to, float value) {
  if (value < 0) return;
  to = value;
}
KERNEL(through_calls, 1, 32) {
  __shared__ float s[32];
  auto get = [=](int at) { return s[at]; };
  put(s[t], t % 2 ? x[t] : -1);
  x[t] = get(31 - t);
}

__device__ __noinline__ float2 doubled(float2 value) { return {2 * value.x, 2 * value.y}; }
KERNEL(structs_in_place, 1, 32) {
  __shared__ half s[32];
  float2* pairs = (float2*)x;
  pairs[t] = doubled(pairs[t]);  // a restart must not do this twice
  s[t] = t;
  x[64 + t] = s[31 - t];
}

KERNEL(copies_in_place, 1, 32) {
  float local[3];
  std::copy(x + 3 * t, x + 3 * t + int(x[103]) - 100, local);
  for (float& each : local) each += 1;
  std::copy_n(local, int(x[103]) - 100, x + 3 * t);  // a restart must not do this twice
  x[200] = 7;
}

KERNEL(global_exchange, 3, 32) { x[i] = x[i ^ 1]; }

KERNEL(read_after_atomics, 1, 32) {
  __shared__ float total;
  if (t == 0) total = 0;
  atomicAdd(&total, x[t]);
  x[t] = total;
}

KERNEL(same_flag, 4, 64) {
  if (x[i + 1] > 0 && x[0] == 0) x[0] = 7;
}

KERNEL(only_some_data_races, 1, 32) {
  __shared__ float s[32];
  s[t] = x[t];
  if (x[t] != 0) x[t] = s[31 - t];
}

KERNEL(last_block_sums, 8, 1) {
  x[100 + i] = 2 * x[i];
  __threadfence();
  if (atomicAdd(x + 200, 1) != 207) return;
  for (int block = 0; block < 8; ++block) x[300] += x[100 + block];
}

// A GPU does not define these.

KERNEL(lost_updates, 1, 64) { x[0] += 1; }
KERNEL(lost_between_blocks, 8, 1) { x[0] += 1; }
KERNEL(one_store_wins, 1, 32) { x[0] = t; }
KERNEL(shift_across_blocks, 4, 32) { x[i + 1] = x[i]; }
KERNEL(either_branch_first, 1, 32) {
  __shared__ float s;
  if (t == 0) s = 5;
  else x[t] = s;
}
KERNEL(absent_lane, 1, 20) { x[t] = __shfl_down_sync(~0u, x[t], 16); }
KERNEL(waits_for_a_block, 2, 1) {
  volatile float* flag = x;
  if (i == 1) *flag = 1;
  while (*flag == 0) {
  }
}

// Faults.

KERNEL(stray_write, 17, 256) { x[i] = 0; }
KERNEL(stray_read, 1, 32) { x[t + 100] = x[t - 1]; }
KERNEL(far_away, 1, 1) { x[1ll << 40] = 0; }
KERNEL(stray_shared, 1, 33) {
  __shared__ float a[32], b[32];
  b[t % 32] = a[t] = x[t];
}
KERNEL(too_little_shared, 1, 32, 64) {
  extern __shared__ float s[];
  s[t] = 0;
}
KERNEL(stray_memcpy, 1, 1) { memcpy(x + 4090, x, 64); }
KERNEL(wild_local, 1, 1) {
  float local[4] = {x[0], x[1], x[2], x[3]};
  x[0] = local[(long long)x[1] << 45];
}
KERNEL(past_local, 1, 1) {
  float local[4] = {x[0], x[1], x[2], x[3]};
  x[0] = local[int(x[4])];
}
KERNEL(store_past_local, 1, 1) {
  float local[4] = {};
  local[int(x[4])] = 1;
  x[0] = local[int(x[3])];
}
KERNEL(before_local, 1, 1) {
  float local[4] = {x[0], x[1], x[2], x[3]};
  x[0] = local[-int(x[1])];
}
__device__ void load(float* to, const float* from, int count) {
  for (int k = 0; k < count; ++k) to[k] = from[k];
}
KERNEL(past_local_in_a_call, 1, 1) {
  float local[4];
  load(local, x, x[5]);
  x[0] = local[int(x[3])];
}
__constant__ float table[4];
KERNEL(past_constant, 1, 5) { x[t] = table[t]; }
__device__ float endless(float x) { return x > 0 ? 2 * endless(x + 1) + x : 0; }
KERNEL(deep_recursion, 1, 1) { x[0] = endless(x[1]); }
KERNEL(by_zero, 1, 2) { x[t + 2] = int(x[2 + t]) / int(x[0]); }
KERNEL(wide_shift, 1, 1) { x[0] = 1u << int(x[32]); }
KERNEL(negative_to_unsigned, 1, 1) { x[0] = unsigned(-x[5]); }
KERNEL(asserts, 1, 4) { assert(x[t] < 3); }
KERNEL(reaches_ptx, 1, 1) { asm volatile("neg.f32 %0, %1;" : "=f"(x[0]) : "f"(x[t++]), "f"(x[t++])); }
KERNEL(too_many_threads, 1, 1025) { x[0] = 1; }
__global__ void fill(float* x) { *x = 1; }
CASE(freed) {
  float* gone;
  cudaMalloc(&gone, 64);
  cudaFree(gone);
  fill<<<1, 1>>>(gone);
}
KERNEL(stepping_past_local, 1, 1) {
  float local[4], *p = local;
  for (int k = 0; k < x[8]; ++k) *p++ = k;
  x[0] = local[int(x[3])];
}
__global__ void in_another_buffer_kernel(float* x, double index) { x[0] = x[int64_t(index)]; }
CASE(in_another_buffer) {
  float* all[2];
  cudaMalloc(all, 256), cudaMalloc(all + 1, 256);
  in_another_buffer_kernel<<<1, 1>>>(all[0], all[1] - all[0]);
  cudaFree(all[0]), cudaFree(all[1]);
}
