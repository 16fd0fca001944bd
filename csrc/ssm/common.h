// What the three methods share: step sizes, decays, the output's last touches, and the walk over segments.
#pragma once

#include "blocks.h"
#include "ssm/problem.h"

namespace offroad::OFFROAD_ISA {
namespace {

using namespace ssm;

// 2^x for any x: a negative step size makes a state grow.
template <int N>
INLINE void decay_each(Vec (&x)[N]) {
#if defined(OFFROAD_ISA_AVX512)
  constexpr float kSeries[] = {0.00967151281f, 0.0555073374f, 0.240222421f, 0.693146978f, 1.0f};
  UNROLL for (int i = 0; i < N; ++i) {
    const Vec fraction = _mm512_maskz_reduce_ps(0xffff, x[i], _MM_FROUND_TO_NEAREST_INT);
    Vec p = splat(0.00132647272f);
    UNROLL for (int term = 0; term < 5; ++term) p = p * fraction + kSeries[term];
    x[i] = _mm512_maskz_scalef_ps(0xffff, p, x[i] - fraction);
  }
#else
  UNROLL for (int i = 0; i < N; ++i) x[i] = -max(splat(-128.0f), -x[i]);
  exp2_each(x);
#endif
}

INLINE Vec decay(Vec x) {
  Vec one[] = {x};
  decay_each(one);
  return one[0];
}

// Long chains of dependent steps leave the CPU idle, so this many vectors go through them side by side.
constexpr int kAbreast = 4;

// log(1 + e) is 2 atanh(e / (2 + e)), whose series is short for e up to 1 and exact near 0.
template <int N>
INLINE void softplus_each(Vec (&x)[N]) {
  Vec s[N], series[N];
  UNROLL for (int i = 0; i < N; ++i) s[i] = abs(x[i]) * -kLog2e;
  exp2_each(s);
  UNROLL for (int i = 0; i < N; ++i) s[i] /= 2.0f + s[i], series[i] = splat(2.0f / 13);
  UNROLL for (int odd = 11; odd > 0; odd -= 2)
    UNROLL for (int i = 0; i < N; ++i) series[i] = series[i] * (s[i] * s[i]) + 2.0f / odd;
  UNROLL for (int i = 0; i < N; ++i) x[i] = max(Vec{}, x[i]) + s[i] * series[i];
}

// Replaces `count` floats, and the rest of their last vector, by what `apply` makes of an array of vectors.
template <class Apply>
INLINE void transform(float* values, Index count, Apply apply) {
  Index i = 0;
  for (; i + kAbreast * kLanes <= count; i += kAbreast * kLanes) {
    Vec x[kAbreast];
    UNROLL for (int k = 0; k < kAbreast; ++k) x[k] = load(values + i + k * kLanes);
    apply(x);
    UNROLL for (int k = 0; k < kAbreast; ++k) store(values + i + k * kLanes, x[k]);
  }
  for (; i < count; i += kLanes) {
    Vec x[] = {load(values + i)};
    apply(x);
    store(values + i, x[0]);
  }
}

// From dt plus its bias.
static void to_step_sizes(const Problem& p, float* dt, Index count) {
  const Vec least = splat(p.dt_min), most = splat(p.dt_max);
  const bool softplus = p.softplus;
  transform(dt, count, [&](auto& x) {
    if (softplus) softplus_each(x);
    for (Vec& value : x) value = select(value > most, most, max(least, value));
  });
}

// Rows that must be transposed go a whole vector of them at a time, so the last ones overlap those before.
template <void (*Move)(const Matrix&, Index, Index, float*, Index)>
static void move_rows(Matrix block, Index count, Index columns, float* rows, Index pitch) {
  if (block.row != size_of(block.dtype) || count < kLanes || count % kLanes == 0)
    return Move(block, count, columns, rows, pitch);
  Move(block, count / kLanes * kLanes, columns, rows, pitch);
  block.data += (count - kLanes) * block.row;
  Move(block, kLanes, columns, rows + (count - kLanes) * pitch, pitch);
}

// Some channels of one head of one row.
struct Place {
  Index row, head;
  Range channels;

  Matrix tokens(const Operand& x, Index first) const {
    return {at(x, row, first, head) + channels.begin * x.item, x.token, x.item, x.dtype};
  }
  // With a row for each item of the state.
  Matrix state(const States& x, Index slot) const {
    return {x.data + slot * x.slot + head * x.head + channels.begin * x.channel, x.item, x.channel, x.dtype};
  }
};

static inline Matrix group_tokens(const Operand& x, Index row, Index first, Index group) {
  return {at(x, row, first, group), x.token, x.item, x.dtype};
}

static inline void fill(float* row, Index count, float value) {
  for (Index i = 0; i < count; i += kLanes) store(row + i, splat(value));
}

// A row of items that may all be one.
static inline void load_spread(DType dtype, const char* from, Index step, Index count, float* to) {
  if (step == 0) fill(to, count, load_item(dtype, from));
  else load_row(dtype, from, step, count, to);
}

// Zeros if the table is absent.
static inline void load_channels(const Matrix& table, const Place& place, float* to) {
  const Index count = length(place.channels);
  if (!table.data) return fill_zero(to, count);
  const char* first = table.data + place.head * table.row + place.channels.begin * table.column;
  load_spread(table.dtype, first, table.column, count, to);
}

// Writes (y + D * x) * silu(z). Each buffer has a row for each token; `z` is room to stage the gate in.
static inline void finish(const Problem& p, const Place& place, Range tokens, float* y, const float* x, const float* D,
                          float* z, Index pitch) {
  const Index count = length(tokens), width = length(place.channels);
  const bool skip = p.D.data, gated = p.z.data;
  if (gated) {
    move_rows<load_block>(place.tokens(p.z, tokens.begin), count, width, z, pitch);
    transform(z, (count - 1) * pitch + width, [](auto& gates) { silu_each(gates); });
  }
  for (Index t = 0; t < count && (skip || gated); ++t)
    for (Index c = 0, i = t * pitch; c < width; c += kLanes, i += kLanes) {
      const Vec value = skip ? load(y + i) + load(D + c) * load(x + i) : load(y + i);
      store(y + i, gated ? value * load(z + i) : value);
    }
  move_rows<store_block>(place.tokens(p.out, tokens.begin), count, width, y, pitch);
}

// The cache lines that the next block needs, to be asked for a few at a time while this one is computed.
struct Lookahead {
  const char** lines;
  Index room, count = 0, next = 0;

  Lookahead(Arena& arena, Index room) : lines(arena.take<const char*>(room)), room(room) {}

  void add(const Matrix& block, Index rows, Index columns) {
    const Index size = size_of(block.dtype);
    if (block.column == size) add_runs(block.data, block.row, rows, columns * size);
    else if (block.row == size && block.column != 0) add_runs(block.data, block.column, columns, rows * size);
  }
  void plan(const Problem& p, const Place& place, Range tokens) {
    count = next = 0;
    const Operand* const operands[] = {&p.x, &p.dt, &p.z, &p.out};
    for (const Operand* x : operands)
      if (x->data && length(tokens) > 0) add(place.tokens(*x, tokens.begin), length(tokens), length(place.channels));
  }
  template <int Lines>
  __attribute__((always_inline)) void fetch() {
    if (next + Lines > count) return;
    UNROLL for (int i = 0; i < Lines; ++i) __builtin_prefetch(lines[next + i], 0, 2);
    next += Lines;
  }

 private:
  void add_runs(const char* first, Index stride, Index runs, Index bytes) {
    for (Index run = 0; run < runs; ++run)
      for (Index i = 0; i < bytes && count < room; i += 64) lines[count++] = first + run * stride + i;
  }
};

// Calls advance(tokens) for each segment of the unit's row. Each head's state is in `states`, as
// `rows` rows of channels `pitch` apart: one for each item, then zeros.
template <class Advance>
static inline void walk(const Problem& p, const Unit& unit, float* states, Index rows, Index pitch, Advance advance) {
  const Row& row = *unit.row;
  const auto move = [&](auto mover, const States& tensor, Index slot) {
    for (Index i = 0; slot >= 0 && i < length(unit.heads); ++i) {
      const Place place{row.number, unit.heads.begin + i, unit.channels};
      mover(place.state(tensor, slot), p.size, length(unit.channels), states + i * rows * pitch, pitch);
    }
  };
  fill_zero(states, length(unit.heads) * rows * pitch);
  move(load_block, p.source, row.source);
  for (Index i = row.segments.begin; i < row.segments.end; ++i) {
    const Segment& segment = p.segments[i];
    if (segment.reset) fill_zero(states, length(unit.heads) * rows * pitch);
    advance(segment.tokens);
    move(store_block, p.picked, segment.pick);
  }
  move(store_block, p.target, row.target);
}

}  // namespace
}  // namespace offroad::OFFROAD_ISA
