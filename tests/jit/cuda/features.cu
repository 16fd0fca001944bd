#include <cooperative_groups.h>
#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <curand_kernel.h>
#include <thrust/tuple.h>

#include <cub/cub.cuh>

#include "cases.h"

namespace cg = cooperative_groups;

namespace kernels {
struct Pair {
  float a, b;
};
template <class T, int Step = 1>
static __global__ void __launch_bounds__(256) add(T* __restrict__ x, const T* absent, Pair pair) {
  int rank = threadIdx.x + blockDim.x * (threadIdx.y + blockDim.y * threadIdx.z);
  int block = blockIdx.x + gridDim.x * (blockIdx.y + gridDim.y * blockIdx.z);
  x[block * 24 + rank] += absent ? 0 : Step * pair.a + pair.b;
}
__global__ void scale(float* x, float by) { x[threadIdx.x] *= by; }
}  // namespace kernels

CASE(launches) {
  dim3 gridDim(2, 3, 2), blockDim(4, 3, 2);
  int evaluated = 0;
  kernels::add<float, 2> << <gridDim, blockDim, 0, 0>> >(x + evaluated++, 0, {1, 3});
  auto pointer = &kernels::scale;
  if (evaluated == 1) pointer<<<1, 8>>>(x, 2);
  float by = 3;
  void *arguments[] = {&x, &by}, *address = (void*)kernels::scale;
  cudaLaunchKernel(address, 1, 4, arguments, 0, nullptr);
  kernels::scale<<<0, 8>>>(x, 2);
  if (cudaGetLastError() != cudaErrorInvalidConfiguration || cudaGetLastError()) throw std::logic_error("no error");
}

__constant__ float weights[2];
__device__ int calls;
extern __shared__ __align__(16) unsigned char everywhere[];
struct Reader {
  unsigned at;
  __device__ Reader() : at{63 - threadIdx.x} {}
  inline __device__ __forceinline__ float operator()() const { return reinterpret_cast<float*>(everywhere)[at]; }
};
__global__ void weigh(float* x) {
  ((float*)everywhere)[threadIdx.x] = x[threadIdx.x];
  int odd = __syncthreads_count(threadIdx.x % 2);
  switch (threadIdx.x % 2) {
    case 0: x[threadIdx.x] = Reader()() * weights[0]; break;
    default:
      do x[threadIdx.x] = odd * weights[1];
      while (false);
  }
  atomicAdd(&calls, 1);
}
CASE(variables) {
  float given[] = {2, 3};
  int count;
  cudaMemcpyToSymbol(weights, given, sizeof given);
  weigh<<<1, 64, 256>>>(x);
  cudaMemcpyFromSymbol(&count, calls, sizeof count);
  x[64] = count;
}

KERNEL(shuffles, 1, 64) {
  float v = x[t];
  x[t] = __shfl_sync(~0u, v, 3, 8);
  x[64 + t] = __shfl_up_sync(~0u, v, 2, 16);
  x[128 + t] = __shfl_down_sync(~0u, double(v), 5);
  x[192 + t] = __shfl_xor_sync(~0u, __float2half(v), 1);
  x[256 + t] = __popc(__ballot_sync(~0u, t % 3 == 0)) + 100 * __any_sync(~0u, t == 40) + 1000 * __all_sync(~0u, t < 32);
  x[320 + t] = __reduce_add_sync(t % 32 < 16 ? 0xffff : 0xffff0000, t);
}

KERNEL(active_lanes, 1, 32) {
  if (t % 4 == 0) x[t] = __popc(__activemask());
  x[32 + t] = __popc(__activemask());
}

KERNEL(atomics, 16, 64) {
  int* whole = (int*)x + 2048;
  atomicAdd(x + 2000, 0.5f);
  atomicMax(whole, 0x45800000 + i);
  __shared__ unsigned wrapping;
  if (t == 0) wrapping = 0;
  __syncthreads();
  atomicInc(&wrapping, 9);
  __syncthreads();
  x[i] = wrapping;
}

KERNEL(compare_and_swap, 2, 64) {
  int *address = (int*)x + 200, old = *address, assumed;
  do {
    assumed = old;
    old = atomicCAS(address, assumed, __float_as_int(__int_as_float(assumed) + x[i]));
  } while (assumed != old);
}

KERNEL(rounding, 4, 256) {
  x[1024 + i] = __half2float(__float2half(x[i]));
  x[2048 + i] = __bfloat162float(__float2bfloat16(x[i]));
  half2 pair = __floats2half2_rn(x[i], 3);
  pair = __hfma2(pair, __lowhigh2highlow(pair), __float2half2_rn(1)) - __half2half2(half(2));
  x[3072 + i] = __low2float(pair);
}

KERNEL(maths, 1, 1) {
  float results[] = {rsqrtf(x[4]), __expf(x[0]), min(x[2], NAN), float(max(1u, 2)), __saturatef(x[9]),
                     float(__float2int_rn(2.5f * x[1])), float(__float2uint_rz(-x[3])), float(__clz(int(x[0])))};
  for (int k = 0; k < 8; ++k) x[16 + k] = results[k];
  sincosf(x[0], x + 24, x + 25);
}

KERNEL(groups, 2, 64) {
  auto block = cg::this_thread_block();
  auto tile = cg::tiled_partition<16>(block);
  float v = x[cg::this_grid().thread_rank()];
  block.sync();
  x[i] = cg::reduce(tile, v, cg::plus<float>());
  x[128 + i] = cg::inclusive_scan(tile, v) + 10000 * tile.meta_group_rank();
}

template <int Threads>
struct Traits {
  using Load = cub::BlockLoad<float, Threads, 2, cub::BLOCK_LOAD_WARP_TRANSPOSE>;
  using Scan = cub::BlockScan<float, Threads>;
};
struct Running {
  float total;
  __device__ float operator()(float block) { return (total += block) - block; }
};
template <class Of>
__global__ void scan_rows(float* x) {
  __shared__ union {
    typename Of::Load::TempStorage load;
    typename Of::Scan::TempStorage scan;
  } storage;
  Running running{0};
  for (int row = 0; row < 2; ++row) {
    float items[2];
    Of::Load(storage.load).Load(x + 128 * row, items, 200 - 128 * row, 0.f);  // nvcc needs no `typename` here
    typename Of::Scan(storage.scan).InclusiveScan(items, items, cub::Sum(), running);
    cub::BlockStore<float, 64, 2>().Store(x + 128 * row, items);
  }
}
CASE(cub_scan) { scan_rows<Traits<64>><<<1, 64>>>(x); }

KERNEL(cub_collectives, 1, 96) {
  using Reduce = cub::BlockReduce<float, 96>;
  __shared__ Reduce::TempStorage storage;
  float v = x[t], sum = Reduce(storage).Sum(v, 90), top = Reduce(storage).Reduce(v, cub::Max()), before, all;
  cub::BlockScan<float, 96>().ExclusiveSum(v, before, all);
  float of_warp = cub::WarpReduce<float>().Sum(v);
  x[t] = before;
  if (t == 0) x[96] = sum, x[97] = top, x[98] = all, x[99] = of_warp;
}

CASE(cub_device) {
  size_t bytes = 0;
  cub::DeviceRadixSort::SortPairs(nullptr, bytes, x, x + 1024, x + 512, x + 1536, 512);
  cub::DeviceRadixSort::SortPairs(x + 4000, bytes, x, x + 1024, x + 512, x + 1536, 512);
  cub::DeviceScan::ExclusiveSum(x + 4000, bytes, x + 512, x + 2048, 512);
  cub::DeviceReduce::Max(x + 4000, bytes, x, x + 3000, 512);
}

// Ways of writing things that real extensions have.
template <class T>
struct SharedMemory {
  __device__ operator T*() {
    extern __shared__ __align__(sizeof(T)) unsigned char raw[];
    return (T*)raw;
  }
};
__host__ __device__ constexpr int halved(int n) {
  for (int i = 0; i < 1; ++i) n = (n + 1) / 2;
  return n;
}
template <int N>
__device__ float pick(const float* x);
template <>
__device__ __forceinline__ float pick<1>(const float* x) { return x[1]; }
static __device__ __inline__ float2& operator+=(float2& a, const float2& b) { return a.x += b.x, a.y += b.y, a; }
struct Shape {
  dim3 blockDim;
  __device__ unsigned width() const { return blockDim.x; }
};
extern "C" __global__ void __launch_bounds__(32, 2) idioms_kernel(float* x, Shape shape, int extra = 5) {
  alignas(16) __shared__ float tile[halved(8)][8 + 1], *spare;
  volatile __shared__ half halves[32];
  float* dynamic = SharedMemory<float>();
  int t = threadIdx.x;
  tile[t / 8][t % 8] = dynamic[t] = x[t];
  halves[t] = __float2half(pick<1>(x + 100));
  if (t < 100) __syncthreads();
  else return;
  float2 sum{};
  auto add = [&](auto value) -> void { sum += make_float2(value, 1); };
#pragma unroll 4
  for (int k = 0;; k++) {
    if (k == 4) goto done;
    else if constexpr (halved(3) == 2) add(tile[k][t % 8]);
  }
done:
  x[t] = sum.x + sum.y + dynamic[31 - t] + halves[0] + extra + shape.width();
}
template <class F>
__global__ void for_each(F f) { f(threadIdx.x); }
#define LAUNCH(kernel, threads, ...) kernel<<<halved(1), threads, sizeof(float) << 5>>>(__VA_ARGS__)
CASE(idioms) {
  LAUNCH(idioms_kernel, 32, x, Shape{dim3(1000)});
  LAUNCH(for_each, 4, [=] __device__(int t) { x[40 + t] = -int(blockDim.x); });
}

// Only device code sees __CUDA_ARCH__.
#ifdef __CUDA_ARCH__
#define ARCH __CUDA_ARCH__
#else
#define ARCH 0
static int one() { return 1; }
#endif
__host__ __device__ int side() {
#ifdef __CUDA_ARCH__
  return 2;
#else
  return one();
#endif
}
__global__ void on_the_device(float* x) { x[0] = ARCH, x[1] = side(); }
CASE(two_readings) {
  x[2] = ARCH, x[3] = side();
#if __CUDA_ARCH__ >= 800
  x[4] = -1;
#else
  on_the_device<<<1, 1>>>(x);
  x[4] = 3;
#endif
}

__device__ void reverse(cg::thread_group group, float* x) {
  float other = x[group.size() - 1 - group.thread_rank()];
  group.sync();
  x[group.thread_rank()] = other;
}
KERNEL(any_group, 1, 64) {
  reverse(cg::this_thread_block(), x);
  reverse(cg::tiled_partition<32>(cg::this_thread_block()), x + 64 + t / 32 * 32);
  x[128 + t] = rintf(100 * erfinvf(erff(t / 50.f - 0.5f)));
}

KERNEL(small_steps, 1, 1) {
  half h = x[5];
  x[0] = h++, x[1] = ++h, x[2] = h--, x[3] = --h;
  x[4] = (half2(h, 1) == half2(5, 1)) + 2 * (half2(h, 1) == half2(5, 2)) + __sad(-1, 4, 10);
  x[5] = __hfma_relu(h, half(-1), half(1));
}

KERNEL(through_the_first_row, 1, 2) {
  float matrix[2][4];
  for (int k = 0; k < x[8]; ++k) matrix[0][k] = k;
  if (t < 2 and threadIdx.y == 0) x[t] = matrix[1][int(x[3])];
}

// nvcc lets a function lack its `return`.
__device__ int put_one(float* x, int t) {
  if (t < 2) x[t] = -1;
}
KERNEL(no_return, 1, 4) { put_one(x, t); }

struct Counter {
  int last;
  __device__ int next() { return ++last; }
};
struct Point {
  float x, y;
  __device__ Point(float x, float y) : x(x), y(y) {}
};
KERNEL(from_the_left, 1, 1) {
  const float* p = x + 100;
  Counter counter{0};
  float3 a = make_float3(*p++, *p++, 0);
  Point b(counter.next(), counter.next()), c = Point(p[t++], p[t++]);
  x[0] = a.x, x[1] = a.y, x[2] = b.x, x[3] = b.y, x[4] = c.x, x[5] = c.y;
}

// A program's own, under names that C++20 or CUDA has too.
template <class T>
__device__ T lerp(T weight, T a, T b) { return a + weight * (b - a); }
__device__ double lerp(double a, double b, double weight) { return a + weight * (b - a); }
template <class T>
__device__ void atomicMin(T* address, T value) { *address = 0; }
KERNEL(namesakes, 1, 1) {
  x[0] = lerp(0.5f, x[10], x[20]), x[1] = lerp(0., 8., 0.25);
  atomicMin((int*)x + 9, __float_as_int(3));
}

KERNEL(from_libraries, 1, 1) {
  curandState never_drawn_from;
  curand_init(0, t, 0, &never_drawn_from);
  x[2] = thrust::get<1>(thrust::make_tuple(1, x[7]));
}

KERNEL(edges, 1, 1) {
  float nan = x[0] / x[0], one = x[1], tiny = one * 0x1p-30f;
  half2 pair(one, 2);
  int agree;
  float results[] = {
      float(__float2int_rn(nan)), float(__double2int_rn(nan)), float(__float2ll_rz(nan)),
      __fadd_ru(one, tiny), __fsub_rz(one, tiny), __fadd_rn(one, tiny), __int2float_rd(-(1 << 24) - int(one)),
      __float2half_ru(tiny), __float2half_rd(-tiny), __float2half_rd(70000 * one), __float2bfloat16_ru(-1.001f * one),
      float(pair != half2(1, 3)), float(pair < half2(2, 3)), float(__vsubss4(0x8005, 0x0106)), float(__vadd4(0x01ff, 0x0102)),
      float(__match_all_sync(1, one, &agree) + agree)};
  for (int k = 0; k < 16; ++k) x[k] = results[k];
}

__constant__ float by_address[4];
__global__ void read_by_address(float* x) { x[threadIdx.x] = by_address[threadIdx.x]; }
CASE(symbol_by_address) {
  const void* symbol = by_address;
  cudaMemcpyToSymbol(symbol, x + 100, sizeof by_address);
  read_by_address<<<1, 4>>>(x);
}

CASE(narrow_sums) {
  bool flags[3000];
  half ones[3000], sums[3000];
  std::fill_n(flags, 3000, true), std::fill_n(ones, 3000, half(1));
  size_t bytes;
  cub::DeviceScan::InclusiveSum(x, bytes, flags, x, 3000);
  cub::DeviceScan::InclusiveSum(x, bytes, ones, sums, 3000);
  x[3000] = sums[2999];
}

// Memory that is reached through a table, a variable, or a pointer that lies outside it.
__device__ float* kept;
__global__ void gather(float** table, float* from_one) { table[0][0] = kept[0] + from_one[1]; }
CASE(indirect_pointers) {
  float **table, *a, *b;
  cudaMalloc(&table, 8), cudaMalloc(&a, 4), cudaMalloc(&b, 4);
  *table = x, *a = 3, *b = 4;
  cudaMemcpyToSymbol(kept, &a, sizeof a);
  gather<<<1, 1>>>(table, b - 1);
  cudaFree(table), cudaFree(a), cudaFree(b);
}
