// A validated norm over the last axis.
#pragma once

#include "types.h"

namespace offroad::norm {

constexpr int kMostAxes = 5;  // before the last

// Byte strides; `data` is null when the argument is absent.
struct Rows {
  char* data;
  Index stride[kMostAxes], item;
  DType dtype;
};

struct Problem {
  Rows x, gate, residual, out, sum;
  Matrix weight, bias;
  int axes;
  Index shape[kMostAxes], groups, group_size;
  float eps;
  bool centered, l2, gate_first, sigmoid_gate;
};

struct Kernels {
  size_t (*scratch_bytes)(const Problem&);
  void (*normalize)(const Problem&, Range rows, char* scratch);
};

}  // namespace offroad::norm
