// Mamba-2's scan. With one decay for a head, a chunk is two products with the state and a small triangle.
// Decays are multiplied up token by token: differences of summed logs would cancel.
#pragma once

#include "ssm/common.h"

namespace offroad::OFFROAD_ISA {
namespace {

class Chunked {
  static constexpr int kChunk = 16;                         // a longer one only adds to the triangle
  static constexpr int kRows = 4, kVectors = kRegisters / 8;  // a block of a product, held in registers

  const Problem& p;
  const Index pitch, rows, size_pitch;
  float *states, *D, *x, *inputs, *y, *z, *B, *C, *steps, *scores, *mix, *weights, *carried;
  Lookahead ahead;

 public:
  Chunked(Arena& arena, const Problem& p)
      : p(p),
        pitch(round_up(p.unit_channels, kLanes)),
        rows(round_up(p.size, kRows)),
        size_pitch(round_up(p.size, kLanes)),
        states(arena.take(p.unit_heads * rows * pitch)),
        D(arena.take(pitch)),
        x(arena.take(kChunk * pitch)),
        inputs(arena.take(kChunk * pitch)),
        y(arena.take(kChunk * pitch)),
        z(arena.take(kChunk * pitch)),
        B(arena.take(kChunk * size_pitch)),
        C(arena.take(kChunk * size_pitch)),
        steps(arena.take(kChunk)),
        scores(arena.take(kChunk * kChunk)),
        mix(arena.take(kChunk * kChunk)),
        weights(arena.take(kChunk)),
        carried(arena.take(kChunk)),
        ahead(arena, kChunk * pitch / 4) {}

  void run(const Unit& unit) {
    walk(p, unit, states, rows, pitch, [&](Range tokens) {
      for (Index t = tokens.begin; t < tokens.end; t += kChunk) advance(unit, {t, lesser(t + kChunk, tokens.end)});
    });
  }

 private:
  void advance(const Unit& unit, Range tokens) {
    const Index row = unit.row->number, count = length(tokens), width = length(unit.channels);
    if (count < kChunk)  // whole blocks are computed, though only `count` rows are used
      fill_zero(B, kChunk * size_pitch), fill_zero(C, kChunk * size_pitch), fill_zero(inputs, kChunk * pitch);
    load_block(group_tokens(p.B, row, tokens.begin, unit.heads.begin / p.heads_per_B), count, p.size, B, size_pitch);
    load_block(group_tokens(p.C, row, tokens.begin, unit.heads.begin / p.heads_per_C), count, p.size, C, size_pitch);
    score(count);
    for (Index head = unit.heads.begin; head < unit.heads.end; ++head) {
      const Place place{row, head, unit.channels};
      float* state = states + (head - unit.heads.begin) * rows * pitch;
      weigh(place, tokens);
      load_block(place.tokens(p.x, tokens.begin), count, width, x, pitch);
      ahead.plan(p, place, {tokens.end, lesser(tokens.end + kChunk, p.tokens)});
      scale_rows(x, steps, count, width);
      in_blocks(width, [&](auto vectors, Index c) { read_out<vectors.value>(state, c, count); });
      scale_rows(inputs, weights, count, width);
      in_blocks(width, [&](auto vectors, Index c) { absorb<vectors.value>(state, c, count); });
      load_channels(p.D, place, D);
      finish(p, place, tokens, y, x, D, z, pitch);
    }
  }

  // scores[t][s] = C[t] . B[s]
  void score(Index count) {
    fill_zero(scores, kChunk * kChunk);
    for (Index t = 0; t < count; ++t)
      for (Index s = 0; s <= t; s += kLanes) {
        Vec sums[kLanes] = {};
        for (Index n = 0; n < size_pitch; n += kLanes) {
          const Vec c = load(C + t * size_pitch + n);
          UNROLL for (int i = 0; i < kLanes; ++i) sums[i] += c * load(B + (s + i) * size_pitch + n);
        }
        store(scores + t * kChunk + s, sum_each(sums));
      }
  }

  // What is left at token t of the old state (carried[t]) and of input s (mix[t][s], with its score),
  // and of each input at the chunk's end (weights[s]).
  void weigh(const Place& place, Range tokens) {
    constexpr int kParts = kChunk / kLanes;
    const Index count = length(tokens);
    const Matrix dt = place.tokens(p.dt, tokens.begin), A = place.state(p.A, 0);
    const float bias = entry(p.dt_bias, place.head, 0, 0), rate = load_item(A.dtype, A.data) * kLog2e;
    float kept[kChunk], number[kChunk];
    load_row(dt.dtype, dt.data, dt.row, count, steps);
    for (Index t = 0; t < count; t += kLanes) store(steps + t, load(steps + t) + bias);
    to_step_sizes(p, steps, count);
    for (Index t = 0; t < count; t += kLanes) store(kept + t, decay(load(steps + t) * rate));
    UNROLL for (int t = 0; t < kChunk; ++t) number[t] = t;
    Vec left[kParts] = {};
    float product = 1;
    for (Index t = 0; t < round_up(count, kRows); ++t) {
      carried[t] = product *= t < count ? kept[t] : 1;
      UNROLL for (int i = 0; i < kParts; ++i) {
        if (t < count) left[i] = select(load(number + i * kLanes) == float(t), splat(1), left[i] * kept[t]);
        store(mix + t * kChunk + i * kLanes, left[i] * load(scores + t * kChunk + i * kLanes));
      }
    }
    UNROLL for (int i = 0; i < kParts; ++i) store(weights + i * kLanes, left[i]);
  }

  void scale_rows(const float* from, const float* factors, Index count, Index width) {
    const Index pitch = this->pitch;
    float* to = inputs;
    for (Index t = 0; t < count; ++t) {
      const Vec factor = splat(factors[t]);
      for (Index i = t * pitch; i < t * pitch + width; i += kLanes) store(to + i, load(from + i) * factor);
    }
  }

  template <class Block>
  INLINE void in_blocks(Index width, Block block) {
    Index c = 0;
    for (; c + (kVectors - 1) * kLanes < width; c += kVectors * kLanes) block(std::integral_constant<int, kVectors>{}, c);
    for (; c + kLanes < width; c += 2 * kLanes) block(std::integral_constant<int, 2>{}, c);
    if (c < width) block(std::integral_constant<int, 1>{}, c);
  }

  // sums[r] += factors[r * step] * row, for r from `first`.
  template <int Vectors>
  INLINE void add_outer(Vec (&sums)[kRows][Vectors], const float* factors, Index step, const float* row, int first = 0) {
    Vec values[Vectors];
    UNROLL for (int v = 0; v < Vectors; ++v) values[v] = load(row + v * kLanes);
    UNROLL for (int r = 0; r < kRows; ++r)
      UNROLL for (int v = 0; v < Vectors; ++v)
        if (r >= first) sums[r][v] += values[v] * factors[r * step];
  }

  // y = carried * (C @ state) + mix @ inputs. A token never touches a later one's input, which may be NaN.
  template <int Vectors>
  void read_out(const float* state, Index c, Index count) {
    for (Index t = 0; t < count; t += kRows) {
      Vec sums[kRows][Vectors] = {};
      for (Index n = 0; n < p.size; ++n) add_outer(sums, C + t * size_pitch + n, size_pitch, state + n * pitch + c);
      UNROLL for (int r = 0; r < kRows; ++r)
        UNROLL for (int v = 0; v < Vectors; ++v) sums[r][v] *= carried[t + r];
      for (Index s = 0; s < t; ++s) add_outer(sums, mix + t * kChunk + s, kChunk, inputs + s * pitch + c);
      UNROLL for (int r = 0; r < kRows; ++r)
        add_outer(sums, mix + t * kChunk + t + r, kChunk, inputs + (t + r) * pitch + c, r);
      store_sums(sums, y + t * pitch + c, pitch);
    }
  }

  // state = carried * state + B.T @ inputs
  template <int Vectors>
  void absorb(float* state, Index c, Index count) {
    const float kept = carried[count - 1];
    for (Index n = 0; n < rows; n += kRows) {
      ahead.fetch<6>();
      Vec sums[kRows][Vectors];
      UNROLL for (int r = 0; r < kRows; ++r)
        UNROLL for (int v = 0; v < Vectors; ++v) sums[r][v] = load(state + (n + r) * pitch + c + v * kLanes) * kept;
      for (Index s = 0; s < count; ++s) add_outer(sums, B + s * size_pitch + n, 1, inputs + s * pitch + c);
      store_sums(sums, state + n * pitch + c, pitch);
    }
  }

  template <int Vectors>
  INLINE void store_sums(const Vec (&sums)[kRows][Vectors], float* to, Index pitch) {
    UNROLL for (int r = 0; r < kRows; ++r)
      UNROLL for (int v = 0; v < Vectors; ++v) store(to + r * pitch + v * kLanes, sums[r][v]);
  }
};

}  // namespace
}  // namespace offroad::OFFROAD_ISA
