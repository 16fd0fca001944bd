// The CUDA half of torch's stable ABI.
#pragma once
#include <torch/csrc/stable/c/shim.h>
#include <torch/headeronly/util/shim_utils.h>

HIDDEN_NAMESPACE_BEGIN(torch, stable, accelerator)
using DeleterFnPtr = void (*)(void*);
using DeviceIndex = int32_t;
using StreamId = int64_t;
using DeviceGuard = offroad::Guard;
struct Stream {
  StreamId id() const { return 0; }
  void* nativeHandle() const { return nullptr; }
};
inline Stream getCurrentStream(DeviceIndex) { return {}; }
inline DeviceIndex getCurrentDeviceIndex() { return 0; }
HIDDEN_NAMESPACE_END(torch, stable, accelerator)

namespace offroad {
// Such a tensor is a handle to one of ATen's, which it may be the last to hold.
template <class T> requires requires(const T& tensor) { static_cast<AtenTensorHandle>(tensor.get()); }
struct Pointed<T> {
  static void admit(const T& tensor, bool is_temporary) {
    Pointed<at::TensorBase>::admit(*reinterpret_cast<at::Tensor*>(tensor.get()), is_temporary);
  }
};
}  // namespace offroad

extern "C" inline AOTITorchError offroad_current_stream(int32_t, void** stream) { return *stream = nullptr, AOTI_TORCH_SUCCESS; }
#define aoti_torch_get_current_cuda_stream offroad_current_stream
#if __has_include(<torch/csrc/stable/macros.h>)
#include <torch/csrc/stable/macros.h>
#undef STD_CUDA_CHECK
#define STD_CUDA_CHECK C10_CUDA_CHECK
#endif
