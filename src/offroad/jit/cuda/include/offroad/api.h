// CUDA's runtime API, for one device whose work is done as it is asked for.
#pragma once
#include <time.h>

enum cudaError {
  cudaSuccess = 0, cudaErrorInvalidValue = 1, cudaErrorMemoryAllocation = 2, cudaErrorInvalidConfiguration = 9,
  cudaErrorInvalidDevice = 101, cudaErrorNotReady = 600, cudaErrorNotSupported = 801, cudaErrorUnknown = 999,
};
using cudaError_t = cudaError;
using cudaStream_t = struct CUstream_st*;
using cudaEvent_t = timespec*;
enum cudaMemcpyKind { cudaMemcpyHostToHost, cudaMemcpyHostToDevice, cudaMemcpyDeviceToHost, cudaMemcpyDeviceToDevice, cudaMemcpyDefault };
enum cudaFuncAttribute { cudaFuncAttributeMaxDynamicSharedMemorySize = 8, cudaFuncAttributePreferredSharedMemoryCarveout };
enum cudaFuncCache { cudaFuncCachePreferNone, cudaFuncCachePreferShared, cudaFuncCachePreferL1, cudaFuncCachePreferEqual };
enum cudaSharedMemConfig { cudaSharedMemBankSizeDefault, cudaSharedMemBankSizeFourByte, cudaSharedMemBankSizeEightByte };
enum { cudaStreamDefault, cudaStreamNonBlocking, cudaEventDisableTiming };
constexpr cudaStream_t cudaStreamPerThread = nullptr, cudaStreamLegacy = nullptr;

struct cudaDeviceProp {
  char name[256] = "cpu";
  int major = 8, minor = 0, warpSize = 32, multiProcessorCount = 16, regsPerBlock = 65536;
  int maxThreadsPerBlock = 1024, maxThreadsPerMultiProcessor = 2048, maxBlocksPerMultiProcessor = 32;
  int maxThreadsDim[3] = {1024, 1024, 64}, maxGridSize[3] = {INT_MAX, 65535, 65535};
  size_t sharedMemPerBlock = 48 << 10, sharedMemPerBlockOptin = offroad::kMostShared, sharedMemPerMultiprocessor = 164 << 10;
};
enum cudaDeviceAttr {
  cudaDevAttrMaxThreadsPerBlock, cudaDevAttrMaxGridDimX, cudaDevAttrMaxSharedMemoryPerBlock, cudaDevAttrWarpSize,
  cudaDevAttrMultiProcessorCount, cudaDevAttrMaxThreadsPerMultiProcessor, cudaDevAttrComputeCapabilityMajor,
  cudaDevAttrComputeCapabilityMinor, cudaDevAttrMaxSharedMemoryPerBlockOptin, cudaDevAttrMaxSharedMemoryPerMultiprocessor,
};

namespace offroad {
inline cudaError_t last_error = cudaSuccess;

// The CPU's tensors have the index -1, and programs index their tables by it.
template <class T>
constexpr T device_index(T given) {
  if constexpr (std::is_integral_v<T>) return given < 0 ? 0 : given;
  else return given;
}
}  // namespace offroad

inline cudaError_t cudaPeekAtLastError() { return offroad::last_error; }
inline cudaError_t cudaGetLastError() { return std::exchange(offroad::last_error, cudaSuccess); }
inline const char* cudaGetErrorString(cudaError_t error) {
  return !error ? "no error" : error == cudaErrorInvalidConfiguration ? "invalid configuration argument" : error == cudaErrorMemoryAllocation ? "out of memory" : "invalid argument";
}
inline const char* cudaGetErrorName(cudaError_t error) {
  return !error ? "cudaSuccess" : error == cudaErrorInvalidConfiguration ? "cudaErrorInvalidConfiguration" : error == cudaErrorMemoryAllocation ? "cudaErrorMemoryAllocation" : "cudaErrorInvalidValue";
}

// With one queue, and nothing to tune, these have nothing to do.
#define OFFROAD_DONE(name) template <class... Any> inline cudaError_t name(Any&&...) { return cudaSuccess; }
OFFROAD_DONE(cudaDeviceSynchronize) OFFROAD_DONE(cudaThreadSynchronize) OFFROAD_DONE(cudaSetDevice)
OFFROAD_DONE(cudaStreamSynchronize) OFFROAD_DONE(cudaStreamDestroy) OFFROAD_DONE(cudaStreamWaitEvent)
OFFROAD_DONE(cudaStreamQuery) OFFROAD_DONE(cudaEventSynchronize) OFFROAD_DONE(cudaEventQuery)
OFFROAD_DONE(cudaFuncSetAttribute) OFFROAD_DONE(cudaFuncSetCacheConfig) OFFROAD_DONE(cudaFuncSetSharedMemConfig)
OFFROAD_DONE(cudaProfilerStart) OFFROAD_DONE(cudaProfilerStop)

inline cudaError_t cudaGetDevice(int* device) { return *device = 0, cudaSuccess; }
inline cudaError_t cudaGetDeviceCount(int* count) { return *count = 1, cudaSuccess; }
inline cudaError_t cudaRuntimeGetVersion(int* version) { return *version = CUDART_VERSION, cudaSuccess; }
inline cudaError_t cudaGetDeviceProperties(cudaDeviceProp* properties, int) { return *properties = {}, cudaSuccess; }
inline cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr which, int) {
  cudaDeviceProp p;
  int values[] = {p.maxThreadsPerBlock, p.maxGridSize[0], int(p.sharedMemPerBlock), p.warpSize, p.multiProcessorCount,
                  p.maxThreadsPerMultiProcessor, p.major, p.minor, int(p.sharedMemPerBlockOptin), int(p.sharedMemPerMultiprocessor)};
  return *value = values[which], cudaSuccess;
}
template <class Kernel>
inline cudaError_t cudaOccupancyMaxActiveBlocksPerMultiprocessor(int* blocks, Kernel, int, size_t) { return *blocks = 1, cudaSuccess; }
template <class Kernel>
inline cudaError_t cudaOccupancyMaxPotentialBlockSize(int* grid, int* block, Kernel, size_t = 0, int most = 0) {
  return *grid = cudaDeviceProp().multiProcessorCount, *block = most ? offroad::min(most, 1024) : 1024, cudaSuccess;
}

inline cudaError_t cudaStreamCreate(cudaStream_t* stream) { return *stream = nullptr, cudaSuccess; }
inline cudaError_t cudaStreamCreateWithFlags(cudaStream_t* stream, unsigned) { return cudaStreamCreate(stream); }
inline cudaError_t cudaEventCreate(cudaEvent_t* event) { return *event = new timespec(), cudaSuccess; }
inline cudaError_t cudaEventCreateWithFlags(cudaEvent_t* event, unsigned) { return cudaEventCreate(event); }
inline cudaError_t cudaEventDestroy(cudaEvent_t event) { return delete event, cudaSuccess; }
inline cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t = nullptr) { return clock_gettime(CLOCK_MONOTONIC, event), cudaSuccess; }
inline cudaError_t cudaEventElapsedTime(float* ms, cudaEvent_t from, cudaEvent_t to) {
  return *ms = (to->tv_sec - from->tv_sec) * 1e3 + (to->tv_nsec - from->tv_nsec) / 1e6, cudaSuccess;
}

#define OFFROAD_ALLOCATOR(name) \
  template <class T, class... Any> inline cudaError_t name(T** pointer, size_t bytes, Any...) { \
    return (*pointer = (T*)offroad::allocate(bytes)) ? cudaSuccess : cudaErrorMemoryAllocation; \
  }
OFFROAD_ALLOCATOR(cudaMalloc) OFFROAD_ALLOCATOR(cudaMallocAsync) OFFROAD_ALLOCATOR(cudaMallocManaged)
OFFROAD_ALLOCATOR(cudaMallocHost) OFFROAD_ALLOCATOR(cudaHostAlloc)
constexpr unsigned cudaHostAllocDefault = 0;
inline cudaError_t cudaFree(void* pointer) { return !pointer || offroad::release(pointer) ? cudaSuccess : cudaErrorInvalidValue; }
inline cudaError_t cudaFreeHost(void* pointer) { return cudaFree(pointer); }
inline cudaError_t cudaFreeAsync(void* pointer, cudaStream_t) { return cudaFree(pointer); }

#define OFFROAD_TRANSFERS(suffix)                                                                                      \
  inline cudaError_t cudaMemset##suffix(void* to, int value, size_t bytes, cudaStream_t = nullptr) {                   \
    return memset(to, value, bytes), cudaSuccess;                                                                      \
  }                                                                                                                    \
  inline cudaError_t cudaMemcpy##suffix(void* to, const void* from, size_t bytes, cudaMemcpyKind, cudaStream_t = nullptr) { \
    return memmove(to, from, bytes), cudaSuccess;                                                                      \
  }                                                                                                                    \
  inline cudaError_t cudaMemcpy2D##suffix(void* to, size_t to_pitch, const void* from, size_t from_pitch, size_t width, size_t height, cudaMemcpyKind, cudaStream_t = nullptr) { \
    for (size_t row = 0; row < height; ++row) memmove((char*)to + row * to_pitch, (char*)from + row * from_pitch, width); \
    return cudaSuccess;                                                                                                \
  }                                                                                                                    \
  inline cudaError_t cudaMemcpyToSymbol##suffix(const void* to, const void* from, size_t bytes, size_t offset = 0, cudaMemcpyKind = {}, cudaStream_t = nullptr) { \
    return cudaMemcpy((char*)to + offset, from, bytes, {});                                                            \
  }                                                                                                                    \
  inline cudaError_t cudaMemcpyFromSymbol##suffix(void* to, const void* from, size_t bytes, size_t offset = 0, cudaMemcpyKind = {}, cudaStream_t = nullptr) { \
    return cudaMemcpy(to, (char*)from + offset, bytes, {});                                                            \
  }                                                                                                                    \
  template <class T>                                                                                                   \
  inline cudaError_t cudaMemcpyToSymbol##suffix(T& to, const void* from, size_t bytes, size_t offset = 0, cudaMemcpyKind = {}, cudaStream_t = nullptr) { \
    return offset + bytes > sizeof(T) ? offroad::last_error = cudaErrorInvalidValue : cudaMemcpy((char*)&to + offset, from, bytes, {}); \
  }                                                                                                                    \
  template <class T>                                                                                                   \
  inline cudaError_t cudaMemcpyFromSymbol##suffix(void* to, T& from, size_t bytes, size_t offset = 0, cudaMemcpyKind = {}, cudaStream_t = nullptr) { \
    return offset + bytes > sizeof(T) ? offroad::last_error = cudaErrorInvalidValue : cudaMemcpy(to, (char*)&from + offset, bytes, {}); \
  }
OFFROAD_TRANSFERS()
OFFROAD_TRANSFERS(Async)
template <class T>
inline cudaError_t cudaGetSymbolAddress(void** address, T& symbol) { return *address = (void*)&symbol, cudaSuccess; }
