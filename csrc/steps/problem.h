// One of torch's small operators, as a strided loop. offroad/speedups/steps/loops.py builds these.
#pragma once

#include "types.h"

namespace offroad::steps {

// clang-format off
#define OFFROAD_LOOPS(X) \
  /* item by item, in floats or in integers */ \
  X(copy) X(add) X(sub) X(mul) X(neg) X(abs) X(maximum) X(minimum) X(where) \
  X(eq) X(ne) X(lt) X(le) X(gt) X(ge) X(bitwise_and) X(bitwise_or) X(bitwise_xor) \
  X(floor_divide) X(remainder) X(shift_right) \
  X(div) X(sqrt) X(rsqrt) X(exp) X(tanh) X(sigmoid) X(silu) X(gelu) X(gelu_tanh) X(cos) X(sin) X(softplus) \
  /* over `depth` places, `step` bytes apart; and at the one of them that operand 2 gives */ \
  X(sum_rows) X(gather) X(scatter) X(locate) \
  /* along the last axis, from here on. Those after cumsum have `depth` results, and a negative `step` descends. */ \
  X(sum) X(softmax) X(cumsum) X(histc) X(argsort) X(stable_argsort) X(topk) X(unsorted_topk)
// clang-format on

enum class Kind : uint8_t {
#define X(name) name,
  OFFROAD_LOOPS(X)
#undef X
};

constexpr int kAxes = 4, kMostOperands = 4;

struct Strided {
  char* data;
  Index stride[kAxes];  // in bytes
  DType dtype;
};

// The result is the first operand. Every operand is read as floats, or else as integers, and rounded as it is stored.
struct Loop {
  Kind kind;
  bool in_floats;
  bool wraps;  // a negative index counts from the end
  int count;
  float divisor;  // of a sum
  Index depth, step, shape[kAxes];
  Strided operands[kMostOperands];
};

static constexpr bool takes_whole_rows(Kind kind) { return kind >= Kind::sum; }

// One row of argsort or topk, whose keys are float32 or int64.
void rank(const Loop&, char* places, char* keys);

struct Kernels {
  // Runs some rows, counted over all axes but the last. False if an index was out of range.
  bool (*run)(const Loop&, Range rows, Range columns);
};

}  // namespace offroad::steps
