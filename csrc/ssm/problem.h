// A validated call of the state space scan.
#pragma once

#include "types.h"

namespace offroad::ssm {

// A (slot, head, channel, state item) tensor with byte strides.
struct States {
  char* data;
  Index slot, head, channel, item;
  DType dtype;
};

// Tokens that run with no break. The state may be zeroed before them, and picked after them.
struct Segment {
  Range tokens;
  bool reset;
  Index pick;  // a slot of Problem::picked, or -1
};

struct Row {
  Index number;
  bool skipped;          // its output is zeros
  Index source, target;  // slots for the first and the last state; -1 for none
  Range segments;
};

enum class Method {
  step,       // one token, on the state where it lies
  selective,  // token by token, with a decay for each item of the state
  chunked,    // matrix products, with one decay for each head
};

struct Problem {
  Operand x, dt, B, C, z, out;
  States A, source, target, picked;  // A has no slots
  Matrix D, dt_bias;                 // (head, channel)
  const Segment* segments;
  Index tokens, size;              // `size` items of state for each channel
  Index heads_per_B, heads_per_C;  // in a group
  Index unit_heads, unit_channels;  // the most that a unit has
  float dt_min, dt_max;
  bool softplus, one_decay;
  Method method;
};

// Channels never mix, so any block of them is a task. The heads of a chunked unit share B and C.
struct Unit {
  const Row* row;
  Range heads, channels;
};

struct Kernels {
  Index lanes;
  size_t (*scratch_bytes)(const Problem&);
  void (*advance)(const Problem&, const Unit&, char* scratch);
};

}  // namespace offroad::ssm
