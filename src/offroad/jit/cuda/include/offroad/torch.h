// The common part of torch's headers, and its CUDA half. This is the header that is precompiled.
#include "prelude.h"

#include <c10/macros/Macros.h>
#include <c10/util/bit_cast.h>
#if __has_include(<torch/headeronly/util/floating_point_utils.h>)
#include <torch/headeronly/util/floating_point_utils.h>
#endif
#define __CUDACC__  // at::Half then converts to and from __half
#include <c10/util/BFloat16.h>
#include <c10/util/Half.h>
#undef __CUDACC__

#include <ATen/AccumulateType.h>
#include <ATen/Dispatch.h>
#include <ATen/OpMathType.h>
#include <torch/types.h>
#include <torch/version.h>

#include <torch/csrc/Exceptions.h>
#include <torch/csrc/utils/pybind.h>

#include <deque>
#include <iostream>

namespace at {
template <class T>
using RestrictPtrTraits = DefaultPtrTraits<T>;
template <>
struct AccumulateTypeDevice<__half, c10::DeviceType::CUDA> {
  using type = float;
};
}  // namespace at

namespace torch {
using NoGradGuard = at::NoGradGuard;
}

namespace detail {
inline at::ScalarType scalar_type(const at::DeprecatedTypeProperties& type) { return type.scalarType(); }
}  // namespace detail

namespace offroad {

struct StorageOwner : Owner {
  c10::weak_intrusive_ptr<c10::StorageImpl> storage;
  explicit StorageOwner(const c10::Storage& given) : storage(given.getWeakStorageImpl()) {}
  bool holds(const void* start, size_t bytes) const override {
    auto living = storage.lock();
    return living && living->data() == start && living->nbytes() == bytes;
  }
};

// CUDA's allocator leaves a freed tensor's values in place, so `x.contiguous().data_ptr()` works there.
inline void keep_briefly(const c10::Storage& storage) {
  static std::mutex mutex;
  static auto& kept = *new std::deque<std::pair<uint64_t, c10::Storage>>;
  std::lock_guard<std::mutex> lock(mutex);
  while (!kept.empty() && (kept.front().first + 4 < launch_count() || kept.size() > 64)) kept.pop_front();
  kept.emplace_back(launch_count(), storage);
}

template <class T> requires std::is_base_of_v<at::TensorBase, T>
struct Pointed<T> {
  static void admit(const at::TensorBase& tensor, bool is_temporary) {
    if (!tensor.defined() || !tensor.has_storage() || !tensor.is_cpu()) return;
    const c10::Storage& storage = tensor.storage();
    if (is_temporary && tensor.use_count() == 1 && storage.use_count() == 1) keep_briefly(storage);
    // Asking for the mutable address first ends any sharing with a lazy copy, which would move the memory.
    offroad::admit(storage.mutable_data(), storage.nbytes(), tensor.element_size(), new StorageOwner(storage));
  }
};
template <class T> requires requires(const T& holder) { static_cast<const at::TensorBase&>(*holder); }
struct Pointed<T> {
  static void admit(const T& holder, bool) { Pointed<at::TensorBase>::admit(*holder, false); }
};

struct Guard {
  template <class... Any> explicit Guard(Any&&...) {}
  template <class Any> void set_device(Any) {}
  template <class Any> void set_index(Any) {}
  template <class Any> void reset_device(Any) {}
};

}  // namespace offroad

namespace c10::cuda {
struct CUDAStream {
  operator cudaStream_t() const { return nullptr; }
  cudaStream_t stream() const { return nullptr; }
  void synchronize() const {}
  DeviceIndex device_index() const { return 0; }
};
inline CUDAStream getCurrentCUDAStream(DeviceIndex = -1) { return {}; }
inline CUDAStream getDefaultCUDAStream(DeviceIndex = -1) { return {}; }
inline CUDAStream getStreamFromPool(bool = false, DeviceIndex = -1) { return {}; }
inline DeviceIndex current_device() { return 0; }
inline DeviceIndex device_count() { return 1; }
inline void set_device(DeviceIndex) {}
inline cudaError_t GetDevice(DeviceIndex* device) { return *device = 0, cudaSuccess; }
inline void device_synchronize() {}
namespace CUDACachingAllocator {
inline void* raw_alloc(size_t bytes) { return offroad::allocate(bytes); }
inline void raw_delete(void* start) { cudaFree(start); }
inline void emptyCache() {}
inline void recordStream(const DataPtr&, CUDAStream) {}
struct CUDAAllocator {
  DataPtr allocate(size_t bytes) const {
    void* start = raw_alloc(bytes);
    return {start, start, raw_delete, kCPU};
  }
};
inline CUDAAllocator* get() {
  static CUDAAllocator allocator;
  return &allocator;
}
}  // namespace CUDACachingAllocator
using CUDAGuard = offroad::Guard;
using OptionalCUDAGuard = offroad::Guard;
using CUDAStreamGuard = offroad::Guard;
}  // namespace c10::cuda

namespace at::cuda {
using namespace c10::cuda;
inline cudaDeviceProp* getCurrentDeviceProperties() {
  static cudaDeviceProp properties;
  return &properties;
}
inline cudaDeviceProp* getDeviceProperties(DeviceIndex) { return getCurrentDeviceProperties(); }
struct CUDAEvent {
  explicit CUDAEvent(unsigned = 0) {}
  void record(CUDAStream = {}) {}
  void block(CUDAStream) {}
  void synchronize() const {}
  bool query() const { return true; }
};
inline bool is_available() { return true; }
inline void synchronize(int64_t = -1) {}
inline int warp_size() { return 32; }
template <class T>
constexpr T ATenCeilDiv(T a, T b) { return (a + b - 1) / b; }
}  // namespace at::cuda

#define C10_CUDA_CHECK(...)                                                       \
  do {                                                                            \
    const cudaError_t offroad_error = (__VA_ARGS__);                              \
    TORCH_CHECK(!offroad_error, "CUDA error: ", cudaGetErrorString(offroad_error)); \
  } while (0)
#define AT_CUDA_CHECK C10_CUDA_CHECK
#define THCudaCheck C10_CUDA_CHECK
#define C10_CUDA_KERNEL_LAUNCH_CHECK() C10_CUDA_CHECK(cudaGetLastError())
#define C10_LAUNCH_BOUNDS_0
#define C10_LAUNCH_BOUNDS_1(...)
#define C10_LAUNCH_BOUNDS_2(...)
#undef CUDA_KERNEL_ASSERT
#define CUDA_KERNEL_ASSERT(test) ((test) ? void() : offroad_assert_fail(#test, __FILE__, __LINE__, ""))
#undef CUDA_KERNEL_ASSERT_MSG
#define CUDA_KERNEL_ASSERT_MSG(test, message) CUDA_KERNEL_ASSERT(test)

OFFROAD_ATOMIC_NAMED(gpuAtomicAdd, old + value)
OFFROAD_ATOMIC_NAMED(gpuAtomicAddNoReturn, old + value)
OFFROAD_ATOMIC_NAMED(gpuAtomicMul, old * value)
OFFROAD_ATOMIC_NAMED(gpuAtomicMax, value > old || value != value ? value : old)
OFFROAD_ATOMIC_NAMED(gpuAtomicMin, value < old || value != value ? value : old)
