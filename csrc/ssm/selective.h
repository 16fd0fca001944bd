// Mamba's scan. Lanes run across channels, so nothing is summed across a vector, and the time goes in exp.
#pragma once

#include "ssm/common.h"

namespace offroad::OFFROAD_ISA {
namespace {

class Selective {
  static constexpr int kItems = kRegisters / 4;  // of the state, held in registers over a tile's tokens
  static constexpr Index kTile = 2048;           // tokens times channels

  const Problem& p;
  const Index pitch, tile, rows, size_pitch;
  float *state, *A, *bias, *D, *x, *dt, *y, *z, *B, *C;
  Lookahead ahead;

 public:
  Selective(Arena& arena, const Problem& p)
      : p(p),
        pitch(round_up(p.unit_channels, kLanes)),
        tile(kTile / pitch),
        rows(round_up(p.size, kItems)),
        size_pitch(round_up(rows, kLanes)),
        state(arena.take(rows * pitch)),
        A(arena.take(rows * pitch)),
        bias(arena.take(pitch)),
        D(arena.take(pitch)),
        x(arena.take(kTile)),
        dt(arena.take(kTile)),
        y(arena.take(kTile)),
        z(arena.take(kTile)),
        B(arena.take(tile * size_pitch)),
        C(arena.take(tile * size_pitch)),
        ahead(arena, kTile / 4) {}

  void run(const Unit& unit) {
    const Place place{unit.row->number, unit.heads.begin, unit.channels};
    fill_zero(A, rows * pitch);
    load_block(place.state(p.A, 0), p.size, length(place.channels), A, pitch);
    for (Index i = 0; i < rows * pitch; i += kLanes) store(A + i, load(A + i) * kLog2e);
    load_channels(p.dt_bias, place, bias), load_channels(p.D, place, D);
    if (size_pitch != round_up(p.size, kLanes)) fill_zero(B, tile * size_pitch), fill_zero(C, tile * size_pitch);
    walk(p, unit, state, rows, pitch, [&](Range tokens) {
      for (Index t = tokens.begin; t < tokens.end; t += tile) advance(place, {t, lesser(t + tile, tokens.end)});
    });
  }

 private:
  void advance(const Place& place, Range tokens) {
    const Index count = length(tokens), width = length(place.channels);
    load_block(place.tokens(p.x, tokens.begin), count, width, x, pitch);
    load_block(place.tokens(p.dt, tokens.begin), count, width, dt, pitch);
    load_block(group_tokens(p.B, place.row, tokens.begin, place.head / p.heads_per_B), count, p.size, B, size_pitch);
    load_block(group_tokens(p.C, place.row, tokens.begin, place.head / p.heads_per_C), count, p.size, C, size_pitch);
    ahead.plan(p, place, {tokens.end, lesser(tokens.end + tile, p.tokens)});
    for (Index t = 0; t < count; ++t)
      for (Index c = 0, i = t * pitch; c < width; c += kLanes, i += kLanes)
        store(dt + i, step_size(p, load(dt + i) + load(bias + c))), store(y + i, Vec{});
    for (Index c = 0; c < width; c += kLanes)
      for (Index n = 0; n < rows; n += kItems) scan(c, n, count);
    finish(p, place, tokens, y, x, D, z, pitch);
  }

  void scan(Index c, Index n, Index count) {
    const Index pitch = this->pitch, size_pitch = this->size_pitch;  // stores could alias members
    const float *x = this->x, *dt = this->dt, *b = B + n, *read_out = C + n;
    float* y = this->y;
    Lookahead ahead = this->ahead;
    Vec h[kItems], rate[kItems];
    UNROLL for (int k = 0; k < kItems; ++k)
      h[k] = load(state + (n + k) * pitch + c), rate[k] = load(A + (n + k) * pitch + c);
    for (Index i = c; i < count * pitch; i += pitch, b += size_pitch, read_out += size_pitch) {
      ahead.fetch<2>();
      const Vec step = load(dt + i), input = step * load(x + i);
      Vec kept[kItems], sum = load(y + i);
      UNROLL for (int k = 0; k < kItems; ++k) kept[k] = step * rate[k];
      decay_each(kept);
      UNROLL for (int k = 0; k < kItems; ++k) h[k] = h[k] * kept[k] + input * b[k], sum += h[k] * read_out[k];
      store(y + i, sum);
    }
    UNROLL for (int k = 0; k < kItems; ++k) store(state + (n + k) * pitch + c, h[k]);
    this->ahead = ahead;
  }
};

}  // namespace
}  // namespace offroad::OFFROAD_ISA
