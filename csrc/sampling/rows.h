// Rows of a vocabulary's scores, in which few items matter.
#pragma once

#include "tensor.h"

namespace offroad::sampling {

struct Rows {
  float* data;
  Index count, width;

  explicit Rows(const Tensor& x) {
    require(x.dtype == DType::f32 && x.rank == 2 && x.shape[0] > 0 && x.shape[1] > 0 && x.shape[1] <= INT32_MAX);
    data = reinterpret_cast<float*>(x.data), count = x.shape[0], width = x.shape[1];
    require(x.stride[1] == sizeof(float) && (count == 1 || x.stride[0] == width * x.stride[1]));
    require(reinterpret_cast<uintptr_t>(data) % alignof(float) == 0);
  }
  float* operator[](Index row) const { return data + row * width; }
};

// Calls visit(i), in order, for each item that is wanted when its turn comes. A visit may narrow what is wanted.
template <class IsWanted, class Visit>
void for_each_wanted(const float* items, Index count, IsWanted is_wanted, Visit visit) {
  constexpr Index kBlock = 64;
  for (Index first = 0; first < count; first += kBlock) {
    const Index end = lesser(first + kBlock, count);
    int wanted = 0;
    for (Index i = first; i < end; ++i) wanted += is_wanted(items[i]);  // in vectors
    for (Index i = first; wanted && i < end; ++i)
      if (is_wanted(items[i])) visit(i);
  }
}

}  // namespace offroad::sampling
