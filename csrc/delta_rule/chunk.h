// The delta rule for kChunk tokens at once, on a staged state with a row for each key dimension.
//
// Eight tokens are enough to turn the work on the state into register-blocked products. A GPU's 64 would
// add half as much again in products between tokens. Decays are multiplied up, never divided, so none overflows.
#pragma once

#include "delta_rule/tokens.h"

namespace offroad::OFFROAD_ISA {

constexpr int kChunk = 8, kTileRows = kRegisters / 4, kTileVectors = 2, kPanel = kTileVectors * kLanes;

constexpr int kLeastChunk = 3;  // fewer tokens are faster one by one

// Memory that is needed next. It is fetched a few lines at a time among the products, since a burst would stall them.
struct Upcoming {
  struct Run {
    const char *begin, *end;
  } runs[4 * kChunk + 2];  // the rows of a chunk's tokens, and two states
  Index count = 0, done = 0, bytes = 0, pace = 0;

  // First lines are fetched together, so that their pages are looked up side by side.
  void add(const char* from, Index size) { runs[count++] = {from, from + size}, bytes += size, prefetch(from, 1); }

  __attribute__((always_inline)) void fetch_some() {
    for (Index left = pace; left > 0 && done < count;) {
      Run& run = runs[done];
      const Index size = lesser(left, run.end - run.begin);
      prefetch(run.begin, size);
      left -= round_up(size, 64), run.begin += size, done += run.begin == run.end;
    }
  }
};

// sum[n] += a[n * a_row + t * a_step] * b[t * b_step], over `steps` values of t.
template <int Rows>
INLINE void accumulate(Vec (&sum)[Rows][kTileVectors], const float* a, Index a_row, Index a_step, const float* b, Index b_step, Index steps) {
  _Pragma("GCC unroll 4") for (Index t = 0; t < steps; ++t, a += a_step, b += b_step) {
    Vec across[kTileVectors];
    UNROLL for (int i = 0; i < kTileVectors; ++i) across[i] = load(b + i * kLanes);
    UNROLL for (int n = 0; n < Rows; ++n) {
      const Vec factor = splat(a[n * a_row]);
      UNROLL for (int i = 0; i < kTileVectors; ++i) sum[n][i] += factor * across[i];
    }
  }
}

// How the tokens of a chunk act on each other, with the decay between them. The scale and the norms
// of q and k are folded in here, which saves a pass over their rows.
struct Coupling {
  float keys[kChunk * kChunk], queries[kChunk * kChunk];  // [later][earlier]
  float key_from_start[kChunk], query_from_start[kChunk], key_to_end[kChunk], decay;
};

// to[i * kChunk + j] = rows[i] . keys[j], for j up to i at least.
static void products(const float* rows, const float* keys, Index pitch, Index depth, float* to) {
  UNROLL for (int first = 0; first < kChunk * kChunk; first += kLanes) {
    Vec sums[kLanes] = {};
    for (Index d = 0; d < depth; d += kLanes) {
      UNROLL for (int n = 0; n < kLanes; ++n) {
        const int i = (first + n) / kChunk, j = (first + n) % kChunk;
        if (j <= i) sums[n] += load(rows + i * pitch + d) * load(keys + j * pitch + d);
      }
    }
    store(to + first, sum_each(sums));
  }
}

static void couple(const Problem& p, const Token* tokens, Index pitch, Coupling& c) {
  products(tokens->k, tokens->k, pitch, p.dim_k, c.keys);
  products(tokens->q, tokens->k, pitch, p.dim_k, c.queries);
  float key[kChunk], query[kChunk];
  for (int i = 0; i < kChunk; ++i) key[i] = c.keys[i * kChunk + i], query[i] = dot(tokens[i].q, tokens[i].q, p.dim_k);
  for (int i = 0; i < kChunk; ++i) key[i] = p.l2norm ? 1 / __builtin_sqrtf(key[i] + 1e-6f) : 1;
  for (int i = 0; i < kChunk; ++i) query[i] = p.l2norm ? p.scale / __builtin_sqrtf(query[i] + 1e-6f) : p.scale;
  c.decay = 1;
  UNROLL for (int i = 0; i < kChunk; ++i) {
    c.decay *= tokens[i].decay;
    c.key_from_start[i] = key[i] * c.decay, c.query_from_start[i] = query[i] * c.decay;
    UNROLL for (int j = 0; j <= i; ++j) {
      c.key_to_end[j] = j == i ? key[j] : c.key_to_end[j] * tokens[i].decay;
      c.keys[i * kChunk + j] *= key[i] * c.key_to_end[j], c.queries[i * kChunk + j] *= query[i] * c.key_to_end[j];
    }
  }
}

template <int Rows>
__attribute__((noinline)) static void read_tile(const float* rows, Index pitch, Index depth, const float* panel,
                                                Index state_pitch, float* to) {
  Vec sum[Rows][kTileVectors] = {};
  accumulate(sum, rows, pitch, 1, panel, state_pitch, depth);
  UNROLL for (int n = 0; n < kTileRows; ++n)
    UNROLL for (int i = 0; i < kTileVectors; ++i) store(to + n * kPanel + i * kLanes, n < Rows ? sum[n][i] : Vec{});
}

// The rows past `count` are zeros.
INLINE void read_panel(const float* rows, Index pitch, Index count, Index depth, const float* panel, Index state_pitch, float* to) {
  for (int first = 0; first < kChunk; first += kTileRows) {
    const auto read = count - first > kTileRows * 3 / 4 ? read_tile<kTileRows>
                      : count - first > kTileRows / 2   ? read_tile<kTileRows * 3 / 4>
                                                        : read_tile<kTileRows / 2>;
    read(rows + first * pitch, pitch, first < count ? depth : 0, panel, state_pitch, to + first * kPanel);
  }
}

// `depth` is rounded up to whole tiles, for which the state and the keys are padded.
__attribute__((noinline)) static void write_panel(const float* keys, Index pitch, Index count, Index depth, const float* written,
                                                  float decay, float* panel, Index state_pitch, Upcoming& upcoming) {
  for (Index first = 0; first < depth; first += kTileRows, panel += kTileRows * state_pitch) {
    upcoming.fetch_some();
    Vec sum[kTileRows][kTileVectors];
    const auto each_vector = [&](auto use) __attribute__((always_inline)) {
      float* row = panel;
      UNROLL for (int n = 0; n < kTileRows; ++n, row += state_pitch) {
        asm volatile("" : "+r"(row));  // or GCC keeps a pointer for each row, in vector registers
        UNROLL for (int i = 0; i < kTileVectors; ++i) use(sum[n][i], row + i * kLanes);
      }
    };
    each_vector([&](Vec& x, float* at) { x = load(at) * decay; });
    accumulate(sum, keys + first, 1, pitch, written, kPanel, count);
    each_vector([&](Vec& x, float* at) { store(at, x); });
  }
}

// Advances the kPanel columns from `column`. The tokens' q and k rows are `pitch` floats apart. Those past `count` are blank.
static void advance_panel(const Token* tokens, Index pitch, Index count, Index depth, const Coupling& c, float* state,
                          Index state_pitch, Index column, Upcoming& upcoming) {
  alignas(64) float keyed[kChunk * kPanel], queried[kChunk * kPanel];
  read_panel(tokens->k, pitch, count, depth, state + column, state_pitch, keyed);
  read_panel(tokens->q, pitch, count, depth, state + column, state_pitch, queried);
  for (int lane = 0; lane < kPanel; lane += kLanes) {
    Vec u[kChunk];
    UNROLL for (int i = 0; i < kChunk; ++i) {
      Vec missing = load(tokens[i].v + column + lane) - c.key_from_start[i] * load(keyed + i * kPanel + lane);
      UNROLL for (int j = 0; j < i; ++j) missing -= c.keys[i * kChunk + j] * u[j];
      u[i] = load(tokens[i].beta + column + lane) * missing;
      Vec out = c.query_from_start[i] * load(queried + i * kPanel + lane);
      UNROLL for (int j = 0; j <= i; ++j) out += c.queries[i * kChunk + j] * u[j];
      store(tokens[i].v + column + lane, out);
      store(keyed + i * kPanel + lane, u[i] * c.key_to_end[i]);
    }
  }
  write_panel(tokens->k, pitch, count, depth, keyed, c.decay, state + column, state_pitch, upcoming);
}

}  // namespace offroad::OFFROAD_ISA
