// One token, in one pass over the state where it lies. A channel's items are whole, contiguous vectors.
#pragma once

#include "ssm/common.h"

namespace offroad::OFFROAD_ISA {
namespace {

class Step {
  const Problem& p;
  const Index pitch;
  float *x, *dt, *inputs, *y, *other, *D, *B, *C;

 public:
  Step(Arena& arena, const Problem& p)
      : p(p),
        pitch(round_up(p.unit_channels, kLanes)),
        x(arena.take(pitch)),
        dt(arena.take(pitch)),
        inputs(arena.take(pitch)),
        y(arena.take(pitch)),
        other(arena.take(pitch)),
        D(arena.take(pitch)),
        B(arena.take(p.size)),
        C(arena.take(p.size)) {}

  void run(const Unit& unit) {
    const Index row = unit.row->number, width = length(unit.channels);
    for (Index head = unit.heads.begin; head < unit.heads.end; ++head) {
      const Place place{row, head, unit.channels};
      if (head == unit.heads.begin || head % p.heads_per_B == 0)
        load_row(p.B.dtype, at(p.B, row, 0, head / p.heads_per_B), p.B.item, p.size, B);
      if (head == unit.heads.begin || head % p.heads_per_C == 0)
        load_row(p.C.dtype, at(p.C, row, 0, head / p.heads_per_C), p.C.item, p.size, C);
      load_row(p.x.dtype, place.tokens(p.x, 0).data, p.x.item, width, x);
      load_spread(p.dt.dtype, place.tokens(p.dt, 0).data, p.dt.item, width, dt);
      load_channels(p.dt_bias, place, other), load_channels(p.D, place, D);
      const Index distinct = p.one_decay ? 1 : width;
      for (Index c = 0; c < distinct; c += kLanes) store(dt + c, load(dt + c) + load(other + c));
      to_step_sizes(p, dt, distinct);
      for (Index c = 0; c < width; c += kLanes) store(inputs + c, load(p.one_decay ? dt : dt + c) * load(x + c));
      const Matrix state = place.state(p.target, unit.row->target), A = place.state(p.A, 0);
      with_float_format(state.dtype, [&](auto format) {
        if (p.one_decay) advance<decltype(format), true>(state, A, width);
        else advance<decltype(format), false>(state, A, width);
      });
      finish(p, place, {0, 1}, y, x, D, other, pitch);
    }
  }

 private:
  template <class Format, bool OneDecay>
  void advance(Matrix state, Matrix A, Index width) {
    const Index size = p.size;  // stores could alias members
    const float *B = this->B, *C = this->C, *dt = this->dt, *inputs = this->inputs;
    const Vec shared = decay(splat(dt[0] * kLog2e * load_item(A.dtype, A.data)));
    for (Index first = 0; first < width; first += kLanes) {
      Vec sums[kLanes];
      const Index count = lesser(kLanes, width - first);
      for (Index i = count; i < kLanes; ++i) sums[i] = Vec{};
      for (Index i = 0, c = first; i < count; ++i, ++c) {
        char* items = state.data + c * state.column;
        const Vec input = splat(inputs[c]), step = splat(dt[c] * kLog2e);
        Vec sum{};
        for (Index n = 0; n < size; n += kLanes, items += kLanes * kSize<Format>) {
          const Vec kept = OneDecay ? shared : decay(step * F32::load(A.data + c * A.column + n * 4));
          const Vec h = Format::load(items) * kept + input * load(B + n);
          __builtin_prefetch(items + 2048, 1);
          Format::store(items, h);
          sum += h * load(C + n);
        }
        sums[i] = sum;
      }
      store(y + first, sum_each(sums));
    }
  }
};

}  // namespace
}  // namespace offroad::OFFROAD_ISA
