// A float weight whose columns are contiguous, as in `x @ w`. Vectors run across the outputs, and each item of x is
// broadcast. An output is summed in the order of its items, so a row of x gives the same bits in any batch.
#pragma once

#include "linear/staging.h"

namespace offroad::OFFROAD_ISA::columns {

// With few rows, a tile of weights stays in registers and meets every row of x. The totals stay in L1.
constexpr int kTileItems = 4, kTileVectors = kRegisters == 32 ? 4 : 2;
constexpr Index kTileOutputs = kTileVectors * kLanes, kMostStreamedRows = 16, kOutputStep = 128, kTotals = 32 * kOutputStep;
constexpr Index kBytesAhead = 4096;

// With many, a strip of sums stays in registers. A panel of widened weights stays in L1, and the totals in L2.
constexpr int kStripRows = 6;
constexpr Index kBlockRows = kLanes == 16 ? 264 : 132, kBlockOutputs = kLanes == 16 ? 256 : 128, kPanelItems = 4096 / kTileOutputs;

// Odd in cache lines, against set conflicts.
static Index pitch_of(const Problem& p) { return padded_depth(p) + 16; }

static size_t staged_bytes(const Problem& p) { return p.rows * pitch_of(p) * sizeof(float); }

static size_t scratch_bytes(const Problem& p) {
  return (kTotals + (p.rows > kMostStreamedRows ? lesser(p.rows, kBlockRows) * kBlockOutputs : 0)) * sizeof(float);
}

static void stage(const Problem& p, Index row) {
  float* staged = reinterpret_cast<float*>(p.staged) + row * pitch_of(p);
  for (Index k = 0; k < p.depth; k += kMostItems) read_items(p, row, k, lesser(kMostItems, padded_depth(p) - k), staged + k);
}

// A tile's totals are laid out [row][output].
template <class Format, int Items>
INLINE void multiply_tile(const char* weights, Index gap, const float* x, Index pitch, Index rows, float* totals) {
  Vec tile[Items][kTileVectors];
  UNROLL for (int k = 0; k < Items; ++k)
    UNROLL for (int i = 0; i < kTileVectors; ++i) tile[k][i] = Format::load(weights + k * gap + i * kLanes * kSize<Format>);
  for (Index m = 0; m < rows; ++m, x += pitch, totals += kTileOutputs) {
    Vec sums[kTileVectors];
    UNROLL for (int i = 0; i < kTileVectors; ++i) sums[i] = load(totals + i * kLanes);
    UNROLL for (int k = 0; k < Items; ++k)
      UNROLL for (int i = 0; i < kTileVectors; ++i) sums[i] += tile[k][i] * splat(x[k]);
    UNROLL for (int i = 0; i < kTileVectors; ++i) store(totals + i * kLanes, sums[i]);
  }
}

template <class Format, int Items>
INLINE void multiply_items(const Problem& p, Range rows, Range outputs, Index item, Index ahead, float* totals) {
  constexpr Index kTileBytes = kTileOutputs * kSize<Format>;
  const Index gap = p.weight.column, pitch = pitch_of(p), count = length(rows);
  const char* weights = p.weight.data + item * gap + outputs.begin * kSize<Format>;
  const float* x = reinterpret_cast<const float*>(p.staged) + rows.begin * pitch + item;
  Index left = length(outputs);
  for (; left >= kTileOutputs; left -= kTileOutputs, weights += kTileBytes, totals += count * kTileOutputs) {
    UNROLL for (int k = 0; k < Items; ++k)
      UNROLL for (Index i = 0; i < kTileBytes; i += 64) prefetch_line(weights + (ahead + k) * gap + i, p.streams_through_l2);
    multiply_tile<Format, Items>(weights, gap, x, pitch, count, totals);
  }
  if (left == 0) return;
  char padded[Items][kTileBytes] = {};
  for (int k = 0; k < Items; ++k) __builtin_memcpy(padded[k], weights + k * gap, left * kSize<Format>);
  multiply_tile<Format, Items>(padded[0], kTileBytes, x, pitch, count, totals);
}

static void finish(const Problem& p, Range rows, Range outputs, const float* totals) {
  for (Index n = 0; n < length(outputs); n += kLanes) {
    const Index first = outputs.begin + n, count = lesser(kLanes, outputs.end - first);
    const Vec bias = per_output(p.bias, first, count, 0);
    const float* sums = totals + n / kTileOutputs * kTileOutputs * length(rows) + n % kTileOutputs;
    for (Index row = rows.begin; row < rows.end; ++row, sums += kTileOutputs) {
      float y[kLanes];
      store(y, load(sums) + bias);
      store_row(p.out.dtype, p.out.data + row * p.out.row + first * p.out.column, p.out.column, count, y);
    }
  }
}

template <int Rows>
INLINE void multiply_strip(const float* panel, Index items, const float* x, Index pitch, bool is_first, float* totals) {
  Vec sums[Rows][kTileVectors];
  UNROLL for (int m = 0; m < Rows; ++m)
    UNROLL for (int i = 0; i < kTileVectors; ++i) sums[m][i] = is_first ? Vec{} : load(totals + m * kTileOutputs + i * kLanes);
  _Pragma("GCC unroll 2") for (Index k = 0; k < items; ++k, panel += kTileOutputs) {
    Vec weights[kTileVectors];
    UNROLL for (int i = 0; i < kTileVectors; ++i) weights[i] = held(load(panel + i * kLanes));
    UNROLL for (int m = 0; m < Rows; ++m) {
      const Vec item = held(splat(x[m * pitch + k]));
      UNROLL for (int i = 0; i < kTileVectors; ++i) sums[m][i] += weights[i] * item;
    }
  }
  UNROLL for (int m = 0; m < Rows; ++m)
    UNROLL for (int i = 0; i < kTileVectors; ++i) store(totals + m * kTileOutputs + i * kLanes, sums[m][i]);
}

// `upcoming` is the next panel's weights, which are fetched a few items for each strip.
__attribute__((noinline)) static void multiply_panel(const Problem& p, const float* panel, Range items, Range rows,
                                                     const char* upcoming, float* totals) {
  const Index pitch = pitch_of(p), count = length(items), bytes = kTileOutputs * size_of(p.weight.dtype);
  const Index pace = ceil_div(kPanelItems, ceil_div(length(rows), kStripRows));
  const float* x = reinterpret_cast<const float*>(p.staged) + rows.begin * pitch + items.begin;
  for (Index left = length(rows), taken, fetched = 0; left > 0; left -= taken, x += taken * pitch, totals += taken * kTileOutputs) {
    for (const Index end = lesser(fetched + pace, kPanelItems); fetched < end; ++fetched)
      for (Index i = 0; i < bytes; i += 64) __builtin_prefetch(upcoming + fetched * p.weight.column + i, 0, 2);
    taken = left >= kStripRows ? kStripRows : left >= 4 ? 4 : lesser(left, 2);
    if (taken == kStripRows) multiply_strip<kStripRows>(panel, count, x, pitch, items.begin == 0, totals);
    else if (taken == 4) multiply_strip<4>(panel, count, x, pitch, items.begin == 0, totals);
    else if (taken == 2) multiply_strip<2>(panel, count, x, pitch, items.begin == 0, totals);
    else multiply_strip<1>(panel, count, x, pitch, items.begin == 0, totals);
  }
}

template <class Format>
static void multiply_in_panels(const Problem& p, Range rows, Range outputs, float* panel, float* totals) {
  const auto weights = [&](Index item, Index output) { return p.weight.data + item * p.weight.column + output * kSize<Format>; };
  for (Index first = outputs.begin; first < outputs.end; first += kBlockOutputs) {
    const Range block{first, lesser(first + kBlockOutputs, outputs.end)};
    for (Index item = 0; item < p.depth; item += kPanelItems) {
      const Range items{item, lesser(item + kPanelItems, p.depth)};
      for (Index output = block.begin; output < block.end; output += kTileOutputs) {
        const Index width = lesser(kTileOutputs, block.end - output);
        if (width < kTileOutputs) fill_zero(panel, length(items) * kTileOutputs);
        for (Index k = 0; k < length(items); ++k)
          load_row<Format>(weights(item + k, output), kSize<Format>, width, panel + k * kTileOutputs, 1);
        const char* upcoming = output + width < block.end ? weights(item, output + width)
                               : items.end < p.depth      ? weights(items.end, block.begin)
                                                          : weights(0, lesser(block.end, p.outputs - 1));
        multiply_panel(p, panel, items, rows, upcoming, totals + (output - first) * length(rows));
      }
    }
    finish(p, rows, block, totals);
  }
}

template <class Format>
static void multiply_as(const Problem p, Range rows, Range outputs, float* totals) {
  if (length(rows) > kMostStreamedRows) return multiply_in_panels<Format>(p, rows, outputs, totals, totals + kTotals);
  const Index width = kTotals / length(rows) / kOutputStep * kOutputStep;
  for (Index first = outputs.begin; first < outputs.end; first += width) {
    const Range block{first, lesser(first + width, outputs.end)};
    const Index ahead = clamp(kBytesAhead / (length(block) * kSize<Format>), kTileItems, 4 * kTileItems);
    fill_zero(totals, round_up(length(block), kTileOutputs) * length(rows));
    Index item = 0;
    for (; item + kTileItems <= p.depth; item += kTileItems) multiply_items<Format, kTileItems>(p, rows, block, item, ahead, totals);
    for (; item < p.depth; ++item) multiply_items<Format, 1>(p, rows, block, item, ahead, totals);
    finish(p, rows, block, totals);
  }
}

static void multiply(const Problem& p, Range rows, Range outputs, char* scratch) {
  float* totals = reinterpret_cast<float*>(scratch);
  if (p.format == Weights::f16) multiply_as<F16>(p, rows, outputs, totals);
  else if (p.format == Weights::bf16) multiply_as<BF16>(p, rows, outputs, totals);
  else multiply_as<F32>(p, rows, outputs, totals);
}

}  // namespace offroad::OFFROAD_ISA::columns
