// A validated call of the gated delta rule, or of the step that prepares its inputs.
#pragma once

#include "types.h"

namespace offroad::delta_rule {

// A (slot, head, key, value) tensor with byte strides.
struct States {
  char* data;
  Index slot, head, key, value;
  DType dtype;
};

// Log decays and write strengths for each token and head, or what they are computed from.
struct Gates {
  Operand g, beta;
  Matrix A_log, dt_bias;
  float beta_scale, softplus_beta, softplus_threshold;
  bool beta_sigmoid, beta_per_value;
};

struct Sequence {
  Index outer, start, length;
  bool skipped;              // its output is zeros
  Index source, target;      // slots for the first and the last state; -1 for none
  const Index* each_target;  // or a slot for the state after each token
};

struct Problem {
  Operand q, k, v, g_key, g_value, out;
  Gates gates;
  States source, target;
  Index heads, group, dim_k, dim_v;  // `heads` value heads, `group` of them to a key head
  float scale;
  bool l2norm, streams_through_l2;
};

// Columns of a state never mix, so a head can be shared among threads.
struct Unit {
  const Sequence* sequence;
  Index head;
  Range values;
};

struct Preparation {
  Operand q, k, v, q_out, k_out, v_out;
  Gates gates;
  float *g_out, *beta_out;
  Index key_heads, heads, dim_k, dim_v;
  bool l2norm, g_exp;
};

struct Kernels {
  size_t (*scratch_bytes)(const Problem&);
  void (*advance)(const Problem&, const Unit& unit, const Unit& next, char* scratch);
  void (*prepare)(const Preparation&, Range tokens, float* row);
};

}  // namespace offroad::delta_rule
