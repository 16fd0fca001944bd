// Mamba's scan. Lanes run across channels, so nothing is summed across a vector, and the time goes in exp.
#pragma once

#include "ssm/common.h"

namespace offroad::OFFROAD_ISA {
namespace {

class Selective {
  static constexpr int kItems = kRegisters / 4;  // of the state, held in registers over a tile's tokens
  static constexpr Index kTile = 2048, kMostTokens = 128;  // a tile is tokens times channels
  static constexpr Index kItemPitch = kMostTokens + 16;    // B and C have a row of tokens for each item

  const Problem& p;
  const Index pitch, tile;
  float *state, *A, *bias, *D, *x, *dt, *y, *z, *B, *C;
  Lookahead ahead;

 public:
  Selective(Arena& arena, const Problem& p)
      : p(p),
        pitch(round_up(p.unit_channels, kLanes)),
        tile(lesser(kTile / pitch / kLanes * kLanes, kMostTokens)),
        state(arena.take(p.size * pitch)),
        A(arena.take(p.size * pitch)),
        bias(arena.take(pitch)),
        D(arena.take(pitch)),
        x(arena.take(kTile)),
        dt(arena.take(kTile)),
        y(arena.take(kTile)),
        z(arena.take(kTile)),
        B(arena.take(p.size * kItemPitch)),
        C(arena.take(p.size * kItemPitch)),
        ahead(arena, kTile / 4) {}

  void run(const Unit& unit) {
    const Place place{unit.row->number, unit.heads.begin, unit.channels};
    fill_zero(A, p.size * pitch);
    load_block(place.state(p.A, 0), p.size, length(place.channels), A, pitch);
    for (Index i = 0; i < p.size * pitch; i += kLanes) store(A + i, load(A + i) * kLog2e);
    load_channels(p.dt_bias, place, bias), load_channels(p.D, place, D);
    walk(p, unit, state, p.size, pitch, [&](Range tokens) {
      for (Index t = tokens.begin; t < tokens.end; t += tile) advance(place, {t, lesser(t + tile, tokens.end)});
    });
  }

 private:
  void advance(const Place& place, Range tokens) {
    const Index count = length(tokens), width = length(place.channels);
    move_rows<load_block>(place.tokens(p.x, tokens.begin), count, width, x, pitch);
    move_rows<load_block>(place.tokens(p.dt, tokens.begin), count, width, dt, pitch);
    const auto load_items = [&](const Operand& from, Index group, float* to) {
      const Matrix items{at(from, place.row, tokens.begin, group), from.item, from.token, from.dtype};
      load_block(items, p.size, count, to, kItemPitch);
    };
    load_items(p.B, place.head / p.heads_per_B, B), load_items(p.C, place.head / p.heads_per_C, C);
    ahead.plan(p, place, {tokens.end, lesser(tokens.end + tile, p.tokens)});
    for (Index t = 0; t < count; ++t)
      for (Index c = 0, i = t * pitch; c < width; c += kLanes, i += kLanes)
        store(dt + i, load(dt + i) + load(bias + c)), store(y + i, Vec{});
    to_step_sizes(p, dt, count * pitch);
    for (Index c = 0; c < width; c += kLanes) scan_from<kItems>(c, 0, count);
    finish(p, place, tokens, y, x, D, z, pitch);
  }

  template <int Items>
  void scan_from(Index c, Index n, Index count) {
    for (; n + Items <= p.size; n += Items) scan<Items>(c, n, count);
    if constexpr (Items > 1) scan_from<Items / 2>(c, n, count);
  }

  template <int Items>
  void scan(Index c, Index n, Index count) {
    const Index pitch = this->pitch;  // stores could alias members
    const float *x = this->x, *dt = this->dt, *b = B + n * kItemPitch, *read_out = C + n * kItemPitch;
    float* y = this->y;
    Lookahead ahead = this->ahead;
    Vec h[Items], rate[Items];
    UNROLL for (int k = 0; k < Items; ++k)
      h[k] = load(state + (n + k) * pitch + c), rate[k] = load(A + (n + k) * pitch + c);
    for (Index i = c; i < count * pitch; i += pitch, ++b, ++read_out) {
      ahead.fetch<Items < kItems ? 4 : 2>();
      const Vec step = load(dt + i), input = step * load(x + i);
      Vec kept[Items], sum = load(y + i);
      UNROLL for (int k = 0; k < Items; ++k) kept[k] = step * rate[k];
      decay_each(kept);
      UNROLL for (int k = 0; k < Items; ++k)
        h[k] = h[k] * kept[k] + input * b[k * kItemPitch], sum += h[k] * read_out[k * kItemPitch];
      store(y + i, sum);
    }
    UNROLL for (int k = 0; k < Items; ++k) store(state + (n + k) * pitch + c, h[k]);
    this->ahead = ahead;
  }
};

}  // namespace
}  // namespace offroad::OFFROAD_ISA
