// Reads a token of the delta rule as fp32: its gates, and its padded rows.
#pragma once

#include "blocks.h"
#include "delta_rule/problem.h"

namespace offroad::OFFROAD_ISA {

using namespace delta_rule;

static float log_decay(const Gates& gates, Index outer, Index token, Index head) {
  if (!gates.g.data) return 0;
  const float g = load_item(gates.g.dtype, at(gates.g, outer, token, head));
  if (!gates.A_log.data) return g;
  const float x = g + entry(gates.dt_bias, 0, head, 0), sharp = x * gates.softplus_beta;
  const float smooth = (sharp > 0 ? sharp : 0) + __builtin_log1pf(__builtin_expf(-__builtin_fabsf(sharp)));
  return -__builtin_expf(entry(gates.A_log, 0, head, 0)) * (sharp > gates.softplus_threshold ? x : smooth / gates.softplus_beta);
}

INLINE Vec strength(const Gates& gates, Vec beta) { return (gates.beta_sigmoid ? sigmoid(beta) : beta) * gates.beta_scale; }

static Vec strength(const Gates& gates, Index outer, Index token, Index head) {
  return strength(gates, splat(gates.beta.data ? load_item(gates.beta.dtype, at(gates.beta, outer, token, head)) : 1));
}

static void load_key(const Operand& x, const char* from, Index dim, bool l2norm, float scale, float* to) {
  load_row(x.dtype, from, x.item, dim, to, l2norm ? 1 : scale);
  if (!l2norm) return;
  const float factor = scale / __builtin_sqrtf(dot(to, to, dim) + 1e-6f);
  for (Index i = 0; i < dim; i += kLanes) store(to + i, load(to + i) * factor);
}

// `q` carries the scale, unless the token was loaded raw. The kernels leave the output in `v`.
struct Token {
  float *q, *k, *v, *beta;
  float decay;
};

static char* values_of(const Operand& x, const Unit& unit, Index t) {
  return at(x, unit.sequence->outer, unit.sequence->start + t, unit.head) + unit.values.begin * x.item;
}

static void load_token(const Problem& p, const Unit& unit, Index t, Token& to, bool raw = false) {
  const Index outer = unit.sequence->outer, token = unit.sequence->start + t, width = length(unit.values);
  load_key(p.q, at(p.q, outer, token, unit.head / p.group), p.dim_k, p.l2norm && !raw, raw ? 1 : p.scale, to.q);
  load_key(p.k, at(p.k, outer, token, unit.head / p.group), p.dim_k, p.l2norm && !raw, 1, to.k);
  load_row(p.v.dtype, values_of(p.v, unit, t), p.v.item, width, to.v);
  to.decay = __builtin_expf(log_decay(p.gates, outer, token, unit.head));
  if (p.gates.beta_per_value) {
    load_row(p.gates.beta.dtype, values_of(p.gates.beta, unit, t), p.gates.beta.item, width, to.beta);
    for (Index i = 0; i < width; i += kLanes) store(to.beta + i, strength(p.gates, load(to.beta + i)));
  } else {
    const Vec beta = strength(p.gates, outer, token, unit.head);
    for (Index i = 0; i < width; i += kLanes) store(to.beta + i, beta);
  }
}

static void store_output(const Problem& p, const Unit& unit, Index t, const float* row) {
  store_row(p.out.dtype, values_of(p.out, unit, t), p.out.item, length(unit.values), row);
}

}  // namespace offroad::OFFROAD_ISA
