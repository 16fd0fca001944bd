// What both linear kernels do to x before they multiply, and to the sums afterwards.
#pragma once

#include "linear/unpack.h"

namespace offroad::OFFROAD_ISA {

constexpr Index kMostItems = ShortMath<false>::kSpan > 512 ? ShortMath<false>::kSpan : 512;

static inline bool uses_pairs(const Problem& p) {
  return kHasPairMath && p.has_pair_products && p.x.dtype == DType::bf16 && p.format == Weights::bf16;
}

// Whole blocks of a row of x, up to kMostItems, gated, and with zeros past its end.
static void read_items(const Problem& p, Index row, Index first, Index count, float* items) {
  const Index real = lesser(count, p.depth - first);
  fill_zero(items + real / kLanes * kLanes, count - real / kLanes * kLanes);
  load_row(p.x.dtype, p.x.data + row * p.x.row + first * p.x.column, p.x.column, real, items);
  if (!p.gate.data) return;
  alignas(64) float z[kMostItems];
  load_row(p.gate.dtype, p.gate.data + row * p.gate.row + first * p.gate.column, p.gate.column, real, z);
  for (Index i = 0; i < real; i += kLanes) store(items + i, load(items + i) * load(z + i) * sigmoid(load(z + i)));
}

// A weight with its multiplier is at most 8 * 127, or 128 * 15. A sum fits 32 bits if its items of x add up to no more.
static inline float largest_sum(const Problem& p) { return p.format == Weights::int4 ? 2.1e6f : 1.11e6f; }

// Returns the scale. NaN and infinity pass through it. If `sums` is not zero, the items will be dealt to that many
// sums, a pair at a time, and add up to `limit` at most in each.
static inline float to_shorts(const float* items, Index count, float range, char* to, int sums = 0, float limit = 1) {
  Vec largest{}, poison{}, sizes{};
  for (Index i = 0; i < count; i += kLanes) {
    const Vec size = abs(load(items + i));
    largest = max(size, largest), poison += size * 0.0f, sizes += size * (range / limit);
  }
  if (sums) largest = max(sums == 1 ? fold_sum(sizes) : 2 * sizes, largest);
  const float most = fold_max(largest)[0], fault = fold_sum(poison)[0], factor = most > 1e-30f && fault == 0 ? range / most : 0;
  for (Index i = 0; i < count; i += kLanes) {
    const Vec rounded = load(items + i) * factor + 12582912.0f;  // leaves the integer in the low bits
    write(to + 2 * i, __builtin_convertvector((UVec)rounded, HalfBits));
  }
  return most / range + fault;
}

static inline void order_as_unpacked(const Problem& p, float* items, Index count) {
  if (p.format == Weights::bf16 || (p.scales.data && p.format != Weights::int4)) reorder_pairs<Alternate>(items, count);
  for (float* bundle = items; p.format == Weights::int4 && bundle < items + count; bundle += kBundle) {
    float groups[kGroups][kGroup];
    __builtin_memcpy(groups, bundle, sizeof groups);
    for (Index item = 0; item < kGroup; ++item)
      UNROLL for (Index group = 0; group < kGroups; ++group) bundle[item * kGroups + group] = groups[group][item];
  }
}

// For int4 weights that are unpacked to 16-bit integers.
static inline void order_in_pairs(float* items, Index count) {
  for (float* bundle = items; bundle < items + count; bundle += kBundle) {
    float groups[kGroups][kGroup];
    __builtin_memcpy(groups, bundle, sizeof groups);
    for (Index pair = 0; pair < kGroup / 2; ++pair)
      UNROLL for (Index i = 0; i < 2 * kGroups; ++i) bundle[2 * pair * kGroups + i] = groups[i / 2][pair / 4 * 8 + pair % 4 + i % 2 * 4];
  }
}

static inline void fetch_per_output(const Problem& p, Index first, Index count) {
  if (p.scales.data) prefetch(p.scales.data + first * p.scales.column, (count + 15) * sizeof(float));
  if (p.bias.data) prefetch(p.bias.data + first * p.bias.column, (count + 15) * sizeof(float));
}

static inline Vec per_output(const Matrix& values, Index first, Index count, float absent) {
  if (!values.data) return splat(absent);
  if (values.dtype == DType::f32 && values.column == sizeof(float) && count == kLanes) return read<Vec>(values.data + first * sizeof(float));
  float items[kLanes] = {};
  load_row(values.dtype, values.data + first * values.column, values.column, count, items);
  return load(items);
}

}  // namespace offroad::OFFROAD_ISA
