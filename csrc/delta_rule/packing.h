// Views of rows that hold one token each: its heads side by side.
#pragma once

#include "tensor.h"

namespace offroad::delta_rule {

// Heads of `dim` items, from item `first` of each row of a 2-D tensor.
inline Operand heads_in_rows(const Tensor& rows, Index first, Index dim) {
  if (!rows) return {};
  return {rows.data + first * rows.stride[1], rows.stride[0], 0, dim * rows.stride[1], rows.stride[1], rows.dtype};
}

}  // namespace offroad::delta_rule
