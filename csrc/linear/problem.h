// A validated product of a few rows with a large weight matrix, whose rows are read where they lie.
#pragma once

#include "types.h"

namespace offroad::linear {

enum class Weights { f32, bf16, f16, int8, int4 };

// An int4 block has kBlock codes in two's complement: byte j holds code j, and code j + kGroup above it.
// A weight is its code, times its group's whole multiplier, times its row's scale.
constexpr Index kGroup = 32, kBlock = 2 * kGroup;

struct Problem {
  Matrix x, gate, weight, multipliers, scales, bias, out;
  Weights format;
  Index rows, outputs, depth;
  char* staged;  // x, as the kernel wants it
};

struct Kernels {
  Index output_step;  // tasks should hold a multiple of this many outputs
  size_t (*staged_bytes)(const Problem&);
  void (*stage)(const Problem&, Index row);
  void (*multiply)(const Problem&, Range outputs);
};

}  // namespace offroad::linear
