// Comes before each file that tvm-ffi is asked to build with CUDA: the CPU's tensors are the device's.
#pragma once

extern "C" {
// Python counts its calls here. A tensor's memory is the kernels' until the call that was given it ends.
__attribute__((weak, visibility("default"))) uint64_t offroad_call;
}

namespace offroad {

struct CallOwner : Owner {
  uint64_t call = offroad_call;
  bool holds(const void*, size_t) const override { return call == offroad_call; }
};

template <class T> requires requires(const T& tensor) { tensor.byte_offset(); tensor.strides(); &T::data_ptr; }
struct Pointed<T> {
  static void admit(const T& tensor, bool) {
    size_t item_bytes = (tensor.dtype().bits * tensor.dtype().lanes + 7) / 8, last = 0;
    for (int axis = 0; axis < tensor.ndim(); ++axis) {
      if (tensor.size(axis) == 0) return;
      last += (tensor.size(axis) - 1) * tensor.stride(axis);
    }
    void* data = (tensor.*&T::data_ptr)();  // a plain call would be rewritten to come here
    offroad::admit(static_cast<char*>(data) + tensor.byte_offset(), (last + 1) * item_bytes, item_bytes, new CallOwner);
  }
};

}  // namespace offroad

#include <dlpack/dlpack.h>
#define kDLCUDA kDLCPU
