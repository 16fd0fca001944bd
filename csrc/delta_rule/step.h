// One token of the delta rule, on a state where it lies. Rows hold whole vectors, with no gaps.
#pragma once

#include "delta_rule/tokens.h"

namespace offroad::OFFROAD_ISA {

// The new state may replace the old. `ahead` is laid out like the old, and is fetched meanwhile.
struct Step {
  const char *from, *ahead;
  char* to;
  Index from_row, to_row, rows, columns;
};

template <class Format, int N>
INLINE void step_some_values(const Step s, const Token t, Index first) {
  constexpr Index kBytes = kLanes * kSize<Format>;
  const Index offset = first * kSize<Format>;
  Vec u[N] = {}, out[N] = {};
  for (Index r = 0; r < s.rows; ++r) {
    const char* row = s.from + r * s.from_row + offset;
    UNROLL for (int i = 0; i < N; ++i) u[i] += t.k[r] * Format::load(row + i * kBytes);
  }
  UNROLL for (int i = 0; i < N; ++i)
    u[i] = load(t.beta + first + i * kLanes) * (load(t.v + first + i * kLanes) - t.decay * u[i]);
  for (Index r = 0; r < s.rows; ++r) {
    const char* row = s.from + r * s.from_row + offset;
    char* to = s.to + r * s.to_row + offset;
    const Vec k = splat(t.k[r]), q = splat(t.q[r]);
    if (s.ahead) prefetch(s.ahead + r * s.from_row + offset, N * kBytes);
    UNROLL for (int i = 0; i < N; ++i) {
      const Vec next = Format::load(row + i * kBytes) * t.decay + k * u[i];
      Format::store(to + i * kBytes, next);
      out[i] += q * next;
    }
  }
  UNROLL for (int i = 0; i < N; ++i) store(t.v + first + i * kLanes, out[i]);
}

// A row for each key dimension.
template <class Format>
static void step_key_rows(const Step& s, const Token& t) {
  constexpr int kMany = kRegisters / 4;
  Index c = 0;
  for (; c + kMany * kLanes <= s.columns; c += kMany * kLanes) step_some_values<Format, kMany>(s, t, c);
  for (; c + 2 * kLanes <= s.columns; c += 2 * kLanes) step_some_values<Format, 2>(s, t, c);
  for (; c < s.columns; c += kLanes) step_some_values<Format, 1>(s, t, c);
}

// A row for each value dimension, kLanes rows at a time. The output needs only the old state and u:
// q . (decay * row + u * k).
template <class Format, bool ThroughL2>
static void step_value_rows(const Step s, const Token t) {
  constexpr int kRows = 4;  // that share each load of k and q
  const float overlap = dot(t.q, t.k, s.columns);
  for (Index first = 0; first < s.rows; first += kLanes) {
    // Half of the next rows are fetched in each of the two passes.
    const bool is_last = first + kLanes == s.rows;
    const char* ahead = s.ahead && is_last ? s.ahead : s.from + (is_last ? first : first + kLanes) * s.from_row;
    Vec by_key[kLanes], by_query[kLanes];
    UNROLL for (int r = 0; r < kLanes; r += kRows) {
      const char* rows = s.from + (first + r) * s.from_row;
      Vec keyed[kRows] = {}, queried[kRows] = {};
      for (Index c = 0; c < s.columns; c += kLanes) {
        const Vec k = load(t.k + c), q = load(t.q + c);
        UNROLL for (int i = 0; i < kRows; ++i) {
          if (i % 2 == 0) prefetch_line(ahead + (r + i) * s.from_row + c * kSize<Format>, ThroughL2);
          const Vec old = held(Format::load(rows + i * s.from_row + c * kSize<Format>));
          keyed[i] += k * old, queried[i] += q * old;
        }
      }
      UNROLL for (int i = 0; i < kRows; ++i) by_key[r + i] = keyed[i], by_query[r + i] = queried[i];
    }
    float u[kLanes];
    store(u, load(t.beta + first) * (load(t.v + first) - t.decay * sum_each(by_key)));
    store(t.v + first, t.decay * sum_each(by_query) + overlap * load(u));

    for (int r = 0; r < kLanes; r += kRows) {
      const char* rows = s.from + (first + r) * s.from_row;
      char* to = s.to + (first + r) * s.to_row;
      Vec written[kRows];
      UNROLL for (int i = 0; i < kRows; ++i) written[i] = splat(u[r + i]);
      for (Index c = 0; c < s.columns; c += kLanes) {
        const Vec k = load(t.k + c);
        UNROLL for (int i = 0; i < kRows; ++i) {
          if (i % 2 == 1) prefetch_line(ahead + (r + i) * s.from_row + c * kSize<Format>, ThroughL2);
          const Vec old = Format::load(rows + i * s.from_row + c * kSize<Format>);
          Format::store(to + i * s.to_row + c * kSize<Format>, old * t.decay + written[i] * k);
        }
      }
    }
  }
}

}  // namespace offroad::OFFROAD_ISA
