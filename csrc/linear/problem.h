// A validated product of some rows with a large weight matrix, which is read where it lies.
#pragma once

#include "types.h"

namespace offroad::linear {

enum class Weights { f32, bf16, f16, int8, grouped_int8, int6, int4 };

// Rows go in blocks of kBlock items. Those of int4 weights are padded to bundles of kGroups groups. A bundle is
// 32-bit words that take its groups in turn, each with the next eight codes of its group, lowest bits first: so a
// lane of a vector stays within one group. A weight is its code less 8, times its group's whole multiplier, times
// its row's scale. A block of grouped int8 has one word of eight 4-bit multipliers. Its item i is in group g = i % 8,
// whose multiplier starts at bit 16 * (g % 2) + 4 * (g / 2). int6 has the same multipliers, and whole blocks of 48 bytes.
// Byte i < 32 has code i in its upper six bits, and the lowest two of code 32 + i. The upper four of those codes follow:
// the first 16 in the lower halves of the last bytes, and the rest in their upper halves.
constexpr Index kBlock = 64, kGroup = 32, kGroups = 8, kBundle = kGroups * kGroup;

struct Problem {
  Matrix x, gate, weight, multipliers, scales, bias, out;
  Weights format;
  Index rows, outputs, depth;
  bool has_pair_products, has_byte_products;  // this CPU's dot products of bf16, and of integers: VNNI, or Arm's
  bool opens_pages;                           // this CPU streams faster if each page is started for it
  bool streams_through_l2;                    // or if its far prefetches stop at L2
  bool by_columns;                            // the weight's columns are contiguous, and its rows are not
  char* staged;  // x, as the kernel wants it
};

static constexpr Index padded_depth(const Problem& p) { return round_up(p.depth, p.format == Weights::int4 ? kBundle : kBlock); }

struct Kernel {
  Index staged_rows;             // that one call of `stage` takes
  Index task_rows, output_step;  // a task has at most that many rows, and best a multiple of that many outputs
  size_t (*staged_bytes)(const Problem&);
  size_t (*scratch_bytes)(const Problem&);  // for each thread
  void (*stage)(const Problem&, Index group);
  void (*multiply)(const Problem&, Range rows, Range outputs, char* scratch);
};

struct Kernels {
  Kernel dots, panels, columns;
};

}  // namespace offroad::linear
