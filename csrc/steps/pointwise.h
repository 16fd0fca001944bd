// The arithmetic of the item-by-item loops.
#pragma once

#include "steps/items.h"

namespace offroad::OFFROAD_ISA::loops {

template <class Function>
INLINE Vec each_lane(Vec x, Function function) {
  UNROLL for (int i = 0; i < kLanes; ++i) x[i] = function(x[i]);
  return x;
}

INLINE Vec root(Vec x) { return each_lane(x, [](float y) { return __builtin_sqrtf(y); }); }

// exp2 is infinite from 2^127.5, a little short of the largest float, so the last doubling is made apart.
INLINE Vec exp(Vec x) {
  const Vec power = x * kLog2e;
  const IVec is_large = power > 127.0f;
  return exp2(select(is_large, select(power > 129.0f, splat(128), power - 1.0f), power)) * select(is_large, splat(2), splat(1));
}

// The normal distribution's function, from Abramowitz and Stegun's 7.1.26: its error is under 1e-7.
INLINE Vec normal_cdf(Vec x) {
  const Vec z = abs(x) * 0.70710678f, t = 1.0f / (1.0f + 0.3275911f * z);
  const Vec series = ((((1.061405429f * t - 1.453152027f) * t + 1.421413741f) * t - 0.284496736f) * t + 0.254829592f) * t;
  const Vec tail = 0.5f * series * exp2(z * z * -kLog2e);
  return select(x < 0.0f, tail, 1.0f - tail);
}

static void compute(Kind kind, Index count, const float* const* in, float* out) {
  const auto in_vectors = [&](auto function) __attribute__((always_inline)) {
    for (Index i = 0; i < count; i += kLanes) store(out + i, function(load(in[0] + i), load(in[1] + i), load(in[2] + i)));
  };
#define CASE(name, result) \
  case Kind::name: return in_vectors([]([[maybe_unused]] Vec a, [[maybe_unused]] Vec b, [[maybe_unused]] Vec c) { return result; })
#define TEST(name, condition) CASE(name, select(condition, splat(1), Vec{}))
  switch (kind) {
    CASE(add, a + b);
    CASE(sub, a - b);
    CASE(mul, a * b);
    CASE(div, a / b);
    CASE(neg, -a);
    CASE(abs, abs(a));
    CASE(maximum, select((a != a) | (a > b), a, b));
    CASE(minimum, select((a != a) | (a < b), a, b));
    CASE(where, select(a != 0.0f, b, c));
    TEST(eq, a == b);
    TEST(ne, a != b);
    TEST(lt, a < b);
    TEST(le, a <= b);
    TEST(gt, a > b);
    TEST(ge, a >= b);
    CASE(sqrt, root(a));
    CASE(rsqrt, 1.0f / root(a));
    CASE(exp, exp(a));
    CASE(tanh, tanh(a));
    CASE(sigmoid, sigmoid(a));
    CASE(silu, a * sigmoid(a));
    CASE(gelu, a * normal_cdf(a));
    CASE(gelu_tanh, a * sigmoid(1.5957691216f * (a + 0.044715f * a * a * a)));
    CASE(cos, each_lane(a, [](float x) { return __builtin_cosf(x); }));
    CASE(sin, each_lane(a, [](float x) { return __builtin_sinf(x); }));
    CASE(softplus, each_lane(a, [](float x) { return x > 20 ? x : __builtin_log1pf(__builtin_expf(x)); }));
    default: return;
  }
#undef TEST
#undef CASE
}

static void compute(Kind kind, Index count, const Index* const* in, Index* out) {
  const auto each = [&](auto function) __attribute__((always_inline)) {
    for (Index i = 0; i < count; ++i) out[i] = Index(function(in[0][i], in[1][i], in[2][i]));
  };
  // Unsigned, so that overflow wraps as torch's does.
#define CASE(name, result) \
  case Kind::name: return each([]([[maybe_unused]] Index a, [[maybe_unused]] Index b, [[maybe_unused]] Index c) { return result; })
  switch (kind) {
    CASE(add, uint64_t(a) + b);
    CASE(sub, uint64_t(a) - b);
    CASE(mul, uint64_t(a) * b);
    CASE(neg, -uint64_t(a));
    CASE(abs, a < 0 ? -uint64_t(a) : a);
    CASE(maximum, greater(a, b));
    CASE(minimum, lesser(a, b));
    CASE(where, a ? b : c);
    CASE(eq, a == b);
    CASE(ne, a != b);
    CASE(lt, a < b);
    CASE(le, a <= b);
    CASE(gt, a > b);
    CASE(ge, a >= b);
    CASE(bitwise_and, a & b);
    CASE(bitwise_or, a | b);
    CASE(bitwise_xor, a ^ b);
    CASE(floor_divide, a / b - (a % b < 0));  // b is positive
    CASE(remainder, a % b + (a % b < 0) * b);
    CASE(shift_right, a >> (b < 0 ? 63 : lesser(b, 63)));
    default: return;
  }
#undef CASE
}

// Most of a step's loops add or multiply plain rows of one dtype, and need no buffers. Returns where it stopped.
static Index add_or_multiply(Kind kind, const Row* rows, Range columns) {
  const Row out = rows[0], a = rows[1], b = rows[2];
  const Index step = size_of(out.dtype);
  if (!is_float(out.dtype) || a.dtype != out.dtype || b.dtype != out.dtype || out.step != step || a.step != step || (b.step != step && b.step))
    return columns.begin;
  Index i = columns.begin;
  with_format(out.dtype, [&](auto format) {
    using Format = decltype(format);
    const Vec same = splat(b.step ? 0 : load_item(b.dtype, b.data));
    for (Vec x[2], y[2] = {same, same}; i + 2 * kLanes <= columns.end; i += 2 * kLanes) {
      load_pair<Format>(a.data + i * kSize<Format>, x[0], x[1]);
      if (b.step) load_pair<Format>(b.data + i * kSize<Format>, y[0], y[1]);
      UNROLL for (int n = 0; n < 2; ++n) x[n] = kind == Kind::add ? x[n] + y[n] : x[n] * y[n];
      store_pair<Format>(out.data + i * kSize<Format>, x[0], x[1]);
    }
  });
  return i;
}

template <class T>
static void pointwise(const Loop& loop, const Row* rows, Range columns) {
  if (loop.kind == Kind::copy && rows[0].dtype == rows[1].dtype) return copy_items(rows[0], rows[1], columns);
  if (loop.kind == Kind::add || loop.kind == Kind::mul) columns.begin = add_or_multiply(loop.kind, rows, columns);
  alignas(64) T buffers[kMostOperands][kChunk];
  for (Index first = columns.begin; first < columns.end; first += kChunk) {
    const Index count = lesser(kChunk, columns.end - first);
    const T* in[kMostOperands - 1] = {};
    for (int i = 1; i < kMostOperands; ++i) in[i - 1] = i < loop.count ? load_items(rows[i], first, count, buffers[i]) : in[0];
    if (loop.kind != Kind::copy) compute(loop.kind, count, in, buffers[0]);
    store_items(rows[0], first, count, loop.kind == Kind::copy ? in[0] : buffers[0]);
  }
}

}  // namespace offroad::OFFROAD_ISA::loops
