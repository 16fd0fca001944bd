// A few rows of x, as dot products along the weight's rows. An output is summed in the same order whatever
// tile it falls in, so a row of x gives the same bits in any batch.
#pragma once

#include "linear/staging.h"

namespace offroad::OFFROAD_ISA::dots {
namespace {

// A tile of sums stays in registers. A panel of weight rows shares each span of x while that is in L1.
constexpr int kTileOutputs = 3, kTileRows = kRegisters == 32 ? 8 : 3, kPanelOutputs = 24, kStreamedRows = 2;

bool uses_bytes(const Problem& p) {
  return kHasByteMath && p.has_byte_products && p.x.dtype != DType::f32 && p.format == Weights::int8;
}

// Whether x is staged as 16-bit integers.
bool uses_shorts(const Problem& p) {
  return uses_bytes(p) || (kHasShortMath && p.x.dtype != DType::f32 && (p.format == Weights::int8 || p.format == Weights::int4));
}

// A staged row is its padded items, then the scale of each span.
struct Staging {
  Index depth, scales, pitch;

  explicit Staging(const Problem& p)
      : depth(round_up(p.depth, kBlock)),
        scales(depth * (uses_shorts(p) || uses_pairs(p) ? 2 : 4)),
        pitch(round_up(scales + 4 * ceil_div(depth, 256), 128) + 64) {}  // odd in cache lines, against set conflicts
};

size_t staged_bytes(const Problem& p) { return p.rows * Staging(p).pitch; }

size_t scratch_bytes(const Problem&) { return 0; }

// Returns the scale. NaN and infinity pass through it.
float to_shorts(const float* items, Index count, bool as_bytes, char* to) {
  const float range = as_bytes ? ByteMath::kLargest : 32767;
  Vec largest{}, poison{};
  for (Index i = 0; i < count; i += kLanes) largest = max(abs(load(items + i)), largest), poison += load(items + i) * 0.0f;
  const float most = fold_max(largest)[0], fault = fold_sum(poison)[0], factor = most > 1e-30f && fault == 0 ? range / most : 0;
  for (Index i = 0; i < count; i += kLanes) {
    const Vec rounded = load(items + i) * factor + 12582912.0f;  // leaves the integer in the low bits
    write(to + 2 * i, __builtin_convertvector((UVec)rounded, HalfBits));
  }
  for (Index i = 0; as_bytes && i < count; i += ByteMath::kItems) ByteMath::split(to + 2 * i);
  return most / range + fault;
}

void stage(const Problem& p, Index row) {
  constexpr Index kSpan = ShortMath<false>::kSpan;
  const Staging staging(p);
  char* to = p.staged + row * staging.pitch;
  for (Index k = 0; k < staging.depth; k += kSpan) {
    alignas(64) float span[kSpan];
    const Index count = lesser(kSpan, staging.depth - k);
    float* items = uses_shorts(p) || uses_pairs(p) ? span : reinterpret_cast<float*>(to) + k;
    read_items(p, row, k, count, items);
    if (uses_shorts(p)) write(to + staging.scales + 4 * (k / kSpan), to_shorts(items, count, uses_bytes(p), to + 2 * k));
    else if (uses_pairs(p)) store_row<BF16>(to + 2 * k, 2, count, items, 1);
    else order_as_unpacked(p, items, count);
  }
}

// Some weight rows, and some staged rows of x, from the same item on.
struct Tile {
  const char *weights[kTileOutputs], *multipliers[kTileOutputs], *x, *scales;
  Index pitch;
};

// How a tile lies among the weights and among the totals, and how far ahead, in bytes, to fetch weights.
struct Walk {
  Index output_gap, total_gap, row_gap, ahead;
};

template <class Math, class Format, int Rows>
INLINE void multiply_tile(const Tile& tile, const Walk& walk, Index count, Vec* totals) {
  using Operand = typename Math::Operand;
  constexpr int kParts = 2 * kLanes / Math::kItems;
  constexpr Index kBlockBytes = kBlock * Format::kBits / 8;
  typename Math::Sum sums[kTileOutputs][Rows] = {};
  for (Index block = 0; block < count / kBlock; ++block) {
    const char* x = tile.x + block * (kBlock / Math::kItems * sizeof(Operand));
    UNROLL for (int n = 0; n < kTileOutputs; ++n)
      UNROLL for (Index i = 0; i < kBlockBytes; i += 64)
        __builtin_prefetch(tile.weights[n] + block * kBlockBytes + walk.ahead + i);
    UNROLL for (Index k = 0; k < kBlock; k += 2 * kLanes) {
      Operand weights[kTileOutputs][kParts];
      UNROLL for (int n = 0; n < kTileOutputs; ++n)
        Format::unpack(tile.weights[n] + block * kBlockBytes, tile.multipliers[n] + block * 4, k, weights[n]);
      UNROLL for (int part = 0; part < kParts; ++part) {
        UNROLL for (int m = 0; m < Rows; ++m) {
          const Operand items = read<Operand>(x + m * tile.pitch + (k / Math::kItems + part) * sizeof(Operand));
          UNROLL for (int n = 0; n < kTileOutputs; ++n) sums[n][m] = Math::multiply_add(sums[n][m], weights[n][part], items);
        }
      }
    }
  }
  UNROLL for (int m = 0; m < Rows; ++m) {
    const float scale = Math::kScaled ? read<float>(tile.scales + m * tile.pitch) : 1;
    UNROLL for (int n = 0; n < kTileOutputs; ++n) {
      Vec& total = totals[m * walk.row_gap + n * walk.total_gap];
      total = Math::add_to(total, sums[n][m], scale);
    }
  }
}

// Tiles come in a few sizes, to keep the code small.
template <class Math, class Format>
__attribute__((noinline)) void multiply_rows(Tile tile, const Walk& walk, Index rows, Index count, Vec* totals) {
  while (rows > 0) {
    const int taken = rows >= kTileRows ? kTileRows : kTileRows > 4 && rows >= 4 ? 4 : rows >= 2 ? 2 : 1;
    if (taken == kTileRows) multiply_tile<Math, Format, kTileRows>(tile, walk, count, totals);
    else if (taken == 4) multiply_tile<Math, Format, lesser(4, kTileRows)>(tile, walk, count, totals);
    else if (taken == 2) multiply_tile<Math, Format, 2>(tile, walk, count, totals);
    else multiply_tile<Math, Format, 1>(tile, walk, count, totals);
    rows -= taken, totals += taken * walk.row_gap, tile.x += taken * tile.pitch, tile.scales += taken * tile.pitch;
  }
}

// Adds the items from k to the end of its span. A tile that overhangs the weights repeats their last row.
template <class Math, class Format>
INLINE void multiply_span(const Problem& p, const Staging& staging, Index first, Range rows, Index k, const Walk& walk, Vec* totals) {
  constexpr Index kItemBytes = sizeof(Vec) / Math::kItems;
  const Index end = lesser(k + Math::kSpan, Format::kBits == 4 ? staging.depth : p.depth), whole = (end - k) / kBlock * kBlock;
  const char* x = p.staged + rows.begin * staging.pitch;
  Tile tile{{}, {}, x + k * kItemBytes, x + staging.scales + 4 * (k / Math::kSpan), staging.pitch};
  for (int n = 0; n < kTileOutputs; ++n) {
    const Index output = lesser(first + n * walk.output_gap, p.outputs - 1);
    tile.weights[n] = p.weight.data + output * p.weight.row + k * Format::kBits / 8;
    tile.multipliers[n] = Format::kBits == 4 ? p.multipliers.data + output * p.multipliers.row + k / kGroup * 2 : tile.weights[n];
  }
  if (length(rows) == 1) multiply_tile<Math, Format, 1>(tile, walk, whole, totals);  // a call would break the stream
  else multiply_rows<Math, Format>(tile, walk, length(rows), whole, totals);
  if (k + whole == end) return;

  char padded[kTileOutputs][kBlock * sizeof(float)] = {};
  for (int n = 0; n < kTileOutputs; ++n) {
    __builtin_memcpy(padded[n], tile.weights[n] + whole * Format::kBits / 8, (end - k - whole) * Format::kBits / 8);
    tile.weights[n] = padded[n];
  }
  tile.x += whole * kItemBytes;
  multiply_rows<Math, Format>(tile, walk, length(rows), kBlock, totals);
}

// `totals` must be readable for a whole number of vectors.
void finish(const Problem& p, Range rows, Range outputs, const Vec* totals, Index row_gap) {
  for (Index first = outputs.begin; first < outputs.end; first += kLanes, totals += kLanes) {
    const Index count = lesser(kLanes, outputs.end - first);
    float y[kLanes];
    const Vec scales = per_output(p.scales, first, count, 1), bias = per_output(p.bias, first, count, 0);
    for (Index m = 0; m < length(rows); ++m) {
      store(y, sum_each(totals + m * row_gap) * scales + bias);
      store_row(p.out.dtype, p.out.data + (rows.begin + m) * p.out.row + first * p.out.column, p.out.column, count, y);
    }
  }
}

// With a row or two of x, memory is the limit, and it is fastest read as a few long streams.
template <class Math, class Format>
void multiply_in_streams(const Problem p, Range outputs) {
  const Staging staging(p);
  const Walk walk{ceil_div(length(outputs), kTileOutputs), kLanes, kTileOutputs * kLanes, 1792};
  for (Index first = 0; first < walk.output_gap; first += kLanes) {
    const Index count = lesser(kLanes, walk.output_gap - first);
    Vec totals[kStreamedRows * kTileOutputs * kLanes];
    for (Index i = 0; i < p.rows * walk.row_gap; ++i) totals[i] = Vec{};
    for (Index i = 0; i < count; ++i)
      for (Index k = 0; k < p.depth; k += Math::kSpan)
        multiply_span<Math, Format>(p, staging, outputs.begin + first + i, {0, p.rows}, k, walk, totals + i);
    for (Index n = 0; n < kTileOutputs; ++n) {
      const Index begin = outputs.begin + n * walk.output_gap + first;
      finish(p, {0, p.rows}, {begin, lesser(begin + count, outputs.end)}, totals + n * kLanes, walk.row_gap);
    }
  }
}

template <class Math, class Format>
void multiply_as(const Problem& p, Range outputs) {
  if (p.rows <= kStreamedRows) return multiply_in_streams<Math, Format>(p, outputs);
  const Staging staging(p);
  Vec totals[kTileRows * kPanelOutputs + kLanes] = {};
  for (Index first = outputs.begin; first < outputs.end; first += kPanelOutputs) {
    const Range panel{first, lesser(first + kPanelOutputs, outputs.end)};
    for (Index row = 0; row < p.rows; row += kTileRows) {
      const Range rows{row, lesser(row + kTileRows, p.rows)};
      const Walk walk{1, 1, kPanelOutputs, row > 0 ? 0 : 2 * kTileOutputs * p.weight.row};
      for (Index i = 0; i < length(rows) * kPanelOutputs; ++i) totals[i] = Vec{};
      for (Index k = 0; k < p.depth; k += Math::kSpan)
        for (Index n = panel.begin; n < panel.end; n += kTileOutputs)
          multiply_span<Math, Format>(p, staging, n, rows, k, walk, totals + (n - first));
      finish(p, rows, panel, totals, walk.row_gap);
    }
  }
}

template <class Format>
void multiply_shorts(const Problem& p, Range outputs) {
#ifdef OFFROAD_ISA_AVX512
  if (__builtin_cpu_supports("avx512vnni")) return multiply_as<ShortMath<true>, Format>(p, outputs);
#endif
  if constexpr (kHasShortMath) multiply_as<ShortMath<false>, Format>(p, outputs);
}

void multiply(const Problem& p, Range, Range outputs, char*) {
  if (uses_pairs(p)) {
    if constexpr (kHasPairMath) multiply_as<PairMath, PairWeights>(p, outputs);
  } else if (uses_bytes(p)) {
    if constexpr (kHasByteMath) multiply_as<ByteMath, ByteWeights>(p, outputs);
  } else if (uses_shorts(p)) {
    p.format == Weights::int8 ? multiply_shorts<Int8Weights>(p, outputs) : multiply_shorts<Int4Weights>(p, outputs);
  } else {
    with_weights(p.format, [&](auto format) { multiply_as<FloatMath, decltype(format)>(p, outputs); });
  }
}

}  // namespace
}  // namespace offroad::OFFROAD_ISA::dots
