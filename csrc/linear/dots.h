// A few rows of x, as dot products along the weight's rows. An output is summed in the same order whatever
// tile it falls in, so a row of x gives the same bits in any batch.
#pragma once

#include "linear/nibbles.h"
#include "linear/staging.h"

namespace offroad::OFFROAD_ISA::dots {
namespace {

// A tile of sums stays in registers. A panel of weight rows shares each span of x while that is in L1.
constexpr int kTileOutputs = 3, kTileRows = kRegisters == 32 ? 8 : 3, kPanelOutputs = 24, kStreamedRows = 8;
constexpr Index kPanelBytes = 192 << 10;

template <class Math>
constexpr int kRowsAtOnce = kIsNibbleMath<Math> ? 8 : kTileRows;

// Calls use(math, format) with the arithmetic for this product.
template <class Use>
INLINE void with_math(const Problem& p, Use use) {
  const auto in_integers = [&](auto has_vnni) {
    using GroupedMath = std::conditional_t<(kLanes > 4), ShortMath<has_vnni>, FloatMath>;
    if (p.format == Weights::int4) use(NibbleMath<has_vnni || !kHasShortMath>{}, Int4Weights{});
    else if (p.format == Weights::grouped_int8) use(GroupedMath{}, GroupedInt8Weights{});
    else if (p.format == Weights::int6) use(GroupedMath{}, Int6Weights{});
    else use(std::conditional_t<kHasShortMath, ShortMath<has_vnni>, ByteMath>{}, std::conditional_t<kHasShortMath, Int8Weights, ByteWeights>{});
  };
  if constexpr (kHasPairMath)
    if (uses_pairs(p)) return use(PairMath{}, PairWeights{});
  if constexpr (kHasShortMath || kHasByteMath) {
    if (p.x.dtype != DType::f32 && p.scales.data && (kHasShortMath || p.has_byte_products)) {
      if constexpr (kHasVnni)
        if (p.has_byte_products) return in_integers(std::true_type{});
      return in_integers(std::false_type{});
    }
  }
  with_weights(p.format, [&](auto format) { use(FloatMath{}, format); });
}

// Of that many staged items, a whole number of blocks or of bundles.
template <class Math>
constexpr Index bytes_of(Index items) {
  if constexpr (kIsNibbleMath<Math>) return items / kBundle * Math::kBundleBytes;
  else return items * (sizeof(Vec) / Math::kItems);
}

// A staged row is its padded items, then the scale of each span.
struct Staging {
  Index depth, scales, pitch;

  template <class Math>
  Staging(const Problem& p, Math)
      : depth(padded_depth(p)),
        scales(bytes_of<Math>(depth)),
        pitch(round_up(scales + 4 * ceil_div(depth, 256), 128) + 64) {}  // odd in cache lines, against set conflicts
};

size_t staged_bytes(const Problem& p) {
  Index pitch = 0;
  with_math(p, [&](auto math, auto) { pitch = Staging(p, math).pitch; });
  return p.rows * pitch;
}

size_t scratch_bytes(const Problem&) { return 0; }

template <class Math>
void stage_as(const Problem& p, Index row) {
  const Staging staging(p, Math{});
  char* staged = p.staged + row * staging.pitch;
  for (Index k = 0; k < staging.depth; k += Math::kSpan) {
    alignas(64) float span[Math::kSpan];
    const Index count = lesser(Math::kSpan, staging.depth - k);
    char *to = staged + bytes_of<Math>(k), *scale = staged + staging.scales + 4 * (k / Math::kSpan);
    float* items = std::is_same_v<Math, FloatMath> ? reinterpret_cast<float*>(to) : span;
    read_items(p, row, k, count, items);
    if constexpr (std::is_same_v<Math, FloatMath>) {
      order_as_unpacked(p, items, count);
    } else if constexpr (std::is_same_v<Math, PairMath>) {
      store_row<BF16>(to, 2, count, items, 1);
    } else if constexpr (std::is_same_v<Math, ByteMath>) {
      write(scale, to_shorts(items, count, ByteMath::kLargest, to));
      for (Index i = 0; i < count; i += ByteMath::kItems) ByteMath::split(to + 2 * i);
    } else if constexpr (kIsNibbleMath<Math>) {
      char shorts[2 * Math::kSpan];
      write(scale, to_shorts(items, count, ByteMath::kLargest, shorts));
      for (Index i = 0; i < count; i += kBundle) Math::stage(shorts + 2 * i, to + bytes_of<Math>(i));
    } else {
      write(scale, to_shorts(items, count, 32767, to, p.multipliers.data ? kLanes : 0, largest_sum(p)));
    }
  }
}

void stage(const Problem& p, Index row) {
  with_math(p, [&](auto math, auto) { stage_as<decltype(math)>(p, row); });
}

// Some weight rows, and some staged rows of x, from the same item on.
struct Tile {
  const char *weights[kTileOutputs], *multipliers[kTileOutputs], *x, *scales;
  Index pitch;
};

// Weights to come, as a stream for each output of a tile. It moves `pace` bytes for each line that a tile reads.
struct Upcoming {
  const char* line;
  Index gap, pace;
  bool to_l2, to_l1;
  Index lead;  // of the fetches to L2 over those to L1

  template <Index Bytes>
  __attribute__((always_inline)) void fetch() {
    UNROLL for (Index i = 0; i < Bytes; i += 64, line += pace * lesser(Bytes, 64) / 64) {
      if (to_l2) UNROLL for (int n = 0; n < kTileOutputs; ++n) __builtin_prefetch(line + n * gap + lead, 0, 2);
      if (to_l1) UNROLL for (int n = 0; n < kTileOutputs; ++n) __builtin_prefetch(line + n * gap);
    }
  }
};

// How a tile lies among the weights and among the totals, and how many bytes ahead to fetch multipliers.
struct Walk {
  Index output_gap, total_gap, row_gap, ahead;
  Upcoming upcoming;
};

template <class Math, class Format, int Rows>
INLINE void multiply_tile(const Tile& tile, Walk& walk, Index count, Vec* totals) {
  using Operand = typename Math::Operand;
  constexpr int kParts = 2 * kLanes / Math::kItems;
  constexpr Index kBlockBytes = kBlock * Format::kBits / 8;
  // Both parts of float weights would not fit in the registers beside the sums, so each is read when its turn comes.
  constexpr bool kReadsAgain = Format::kBits >= 16 && kTileOutputs * (Rows + kParts) + 2 > kRegisters && kParts > 1;
  typename Math::Sum sums[kTileOutputs][Rows] = {};
  Upcoming upcoming = walk.upcoming;
  for (Index block = 0; block < count / kBlock; ++block) {
    const char* x = tile.x + block * (kBlock / Math::kItems * sizeof(Operand));
    upcoming.fetch<kBlockBytes>();
    UNROLL for (Index k = 0; k < kBlock; k += 2 * kLanes) {
      Operand weights[kTileOutputs][kParts];
      UNROLL for (int part = 0; part < kParts; ++part) {
        if (kReadsAgain) asm volatile("" : : : "memory");
        if (kReadsAgain || part == 0)
          UNROLL for (int n = 0; n < kTileOutputs; ++n)
            Format::unpack(tile.weights[n] + block * kBlockBytes, tile.multipliers[n] + multipliers_before<Format>(block * kBlock), k, weights[n]);
        UNROLL for (int m = 0; m < Rows; ++m) {
          const Operand items = held(read<Operand>(x + m * tile.pitch + (k / Math::kItems + part) * sizeof(Operand)));
          UNROLL for (int n = 0; n < kTileOutputs; ++n) sums[n][m] = Math::multiply_add(sums[n][m], weights[n][part], items);
        }
      }
    }
  }
  walk.upcoming = upcoming;
  UNROLL for (int m = 0; m < Rows; ++m) {
    const float scale = Math::kScaled ? read<float>(tile.scales + m * tile.pitch) : 1;
    UNROLL for (int n = 0; n < kTileOutputs; ++n) {
      Vec& total = totals[m * walk.row_gap + n * walk.total_gap];
      total = Math::add_to(total, sums[n][m], scale);
    }
  }
}

// The codes fill the registers, so these sums lie in memory, and one loop serves any number of rows.
template <class Math>
INLINE void multiply_bundles(const Tile& tile, Walk& walk, Index rows, Index count, Vec* totals) {
  constexpr int kTogether = kLanes == 16 ? kTileOutputs : 1;
  UVec sums[kRowsAtOnce<Math> * kTileOutputs];
  for (Index m = 0; m < rows; ++m)
    UNROLL for (int n = 0; n < kTileOutputs; ++n) sums[m * kTileOutputs + n] = UVec{};
  for (Index bundle = 0; bundle < count / kBundle; ++bundle) {
    walk.upcoming.fetch<kBundle / 2>();
    UNROLL for (int n = 0; n < kTileOutputs; ++n) __builtin_prefetch(tile.multipliers[n] + bundle * kGroups * 2 + walk.ahead);
    UNROLL for (int n = 0; n < kTileOutputs; n += kTogether)
      Math::template add_bundle<kTogether, kTileOutputs>(tile.weights + n, tile.multipliers + n, bundle, tile.x, tile.pitch, rows, sums + n);
  }
  for (Index m = 0; m < rows; ++m) {
    const float scale = read<float>(tile.scales + m * tile.pitch);
    UNROLL for (int n = 0; n < kTileOutputs; ++n)
      totals[m * walk.row_gap + n * walk.total_gap] += to_float((IVec)sums[m * kTileOutputs + n]) * scale;
  }
}

// Tiles come in a few sizes, to keep the code small.
constexpr int next_tile(Index rows) { return rows >= kTileRows ? kTileRows : int(lesser(rows, 4)); }

// How many times each weight is read.
template <class Math>
Index count_passes(Index rows) {
  if constexpr (kIsNibbleMath<Math>) return ceil_div(rows, kRowsAtOnce<Math>);
  Index passes = 0;
  for (; rows > 0; rows -= next_tile(rows)) ++passes;
  return passes;
}

template <class Math, class Format>
__attribute__((noinline)) void multiply_rows(Tile tile, Walk& walk, Index rows, Index count, Vec* totals) {
  while (rows > 0) {
    const int taken = next_tile(rows);
    if (taken == kTileRows) multiply_tile<Math, Format, kTileRows>(tile, walk, count, totals);
    else if (taken == 4) multiply_tile<Math, Format, lesser(4, kTileRows)>(tile, walk, count, totals);
    else if (taken == 3) multiply_tile<Math, Format, 3>(tile, walk, count, totals);
    else if (taken == 2) multiply_tile<Math, Format, 2>(tile, walk, count, totals);
    else multiply_tile<Math, Format, 1>(tile, walk, count, totals);
    rows -= taken, totals += taken * walk.row_gap, tile.x += taken * tile.pitch, tile.scales += taken * tile.pitch;
  }
}

// Adds the items from k to the end of its span. A tile that overhangs the weights repeats their last row.
template <class Math, class Format>
INLINE void multiply_span(const Problem& p, const Staging& staging, Index first, Range rows, Index k, Walk& walk, Vec* totals) {
  const Index end = lesser(k + Math::kSpan, Format::kBits == 4 ? staging.depth : p.depth), whole = (end - k) / kBlock * kBlock;
  const char* x = p.staged + rows.begin * staging.pitch;
  Tile tile{{}, {}, x + bytes_of<Math>(k), x + staging.scales + 4 * (k / Math::kSpan), staging.pitch};
  for (int n = 0; n < kTileOutputs; ++n) {
    const Index output = lesser(first + n * walk.output_gap, p.outputs - 1);
    tile.weights[n] = p.weight.data + output * p.weight.row + k * Format::kBits / 8;
    tile.multipliers[n] = kHasMultipliers<Format> ? p.multipliers.data + output * p.multipliers.row + multipliers_before<Format>(k) : tile.weights[n];
    if constexpr (kHasMultipliers<Format> && Format::kBits > 4) __builtin_prefetch(tile.multipliers[n] + walk.ahead);
  }
  if constexpr (kIsNibbleMath<Math>) {
    if (length(rows) == 1) multiply_bundles<Math>(tile, walk, 1, whole, totals);
    else multiply_bundles<Math>(tile, walk, length(rows), whole, totals);
  } else {
    if (length(rows) == 1) multiply_tile<Math, Format, 1>(tile, walk, whole, totals);  // a call would break the stream
    else multiply_rows<Math, Format>(tile, walk, length(rows), whole, totals);
    if (k + whole == end) return;

    char padded[kTileOutputs][kBlock * sizeof(float)] = {};
    for (int n = 0; n < kTileOutputs; ++n) {
      __builtin_memcpy(padded[n], tile.weights[n] + whole * Format::kBits / 8, (end - k - whole) * Format::kBits / 8);
      tile.weights[n] = padded[n], tile.multipliers[n] += multipliers_before<Format>(whole);
    }
    tile.x += bytes_of<Math>(whole);
    multiply_rows<Math, Format>(tile, walk, length(rows), kBlock, totals);
  }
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

// With few rows of x, memory is the limit, and it is fastest read as a few long streams.
template <class Math, class Format>
void multiply_in_streams(const Problem p, Range outputs) {
  const Staging staging(p, Math{});
  const Index gap = ceil_div(length(outputs), kTileOutputs);
  const Index ahead = p.opens_pages ? 1792 : p.streams_through_l2 ? 256 : 1024, lead = p.streams_through_l2 ? 2048 : 0;
  const Index pace = ceil_div(64, count_passes<Math>(p.rows));
  Walk walk{gap, kLanes, kTileOutputs * kLanes, (ahead + lead) / 8, {nullptr, gap * p.weight.row, pace, lead > 0, true, lead}};
  Vec totals[kStreamedRows * kTileOutputs * kLanes];
  if (gap < kLanes)
    for (Index i = 0; i < p.rows * walk.row_gap; ++i) totals[i] = Vec{};
  for (Index first = 0; first < walk.output_gap; first += kLanes) {
    const Index count = lesser(kLanes, walk.output_gap - first);
    for (Index n = 0; n < kTileOutputs; ++n) fetch_per_output(p, outputs.begin + n * gap + first, kLanes);
    for (Index i = 0; i < count; ++i) {
      for (Index m = 0; m < p.rows; ++m)  // here, among the products: cleared all at once, they stall the streams
        UNROLL for (int n = 0; n < kTileOutputs; ++n) totals[m * walk.row_gap + n * kLanes + i] = Vec{};
      walk.upcoming.line = p.weight.data + (outputs.begin + first + i) * p.weight.row + ahead;
      for (Index k = 0; k < p.depth; k += Math::kSpan) {
        if (p.opens_pages && k * Format::kBits / 8 % 1024 == 0)
          UNROLL for (int n = 0; n < kTileOutputs; ++n) open_next_page(walk.upcoming.line + n * walk.upcoming.gap);
        multiply_span<Math, Format>(p, staging, outputs.begin + first + i, {0, p.rows}, k, walk, totals + i);
      }
    }
    for (Index n = 0; n < kTileOutputs; ++n) {
      const Index begin = outputs.begin + n * walk.output_gap + first;
      finish(p, {0, p.rows}, {begin, lesser(begin + count, outputs.end)}, totals + n * kLanes, walk.row_gap);
    }
  }
}

template <class Math, class Format>
void multiply_as(const Problem& p, Range outputs) {
  // Streams for more than two rows have been timed only on Zen 4.
  if (p.rows <= (p.streams_through_l2 ? kStreamedRows : 2)) return multiply_in_streams<Math, Format>(p, outputs);
  const Staging staging(p, Math{});
  Vec totals[kRowsAtOnce<Math> * kPanelOutputs + kLanes] = {};
  // A panel is read in short pieces, so the next is fetched meanwhile in address order, which memory serves faster.
  const Index tiles = clamp(kPanelBytes / (kTileOutputs * staging.depth * Format::kBits / 8), 2, kPanelOutputs / kTileOutputs);
  const Index size = tiles * kTileOutputs, pace = ceil_div(64, count_passes<Math>(p.rows));
  for (Index first = outputs.begin; first < outputs.end; first += size) {
    const Range panel{first, lesser(first + size, outputs.end)};
    fetch_per_output(p, first, size);
    const Upcoming next{p.weight.data + panel.end * p.weight.row, tiles * p.weight.row, pace, p.streams_through_l2, !p.streams_through_l2, 0};
    Walk walk{1, 1, kPanelOutputs, size * p.multipliers.row, next};
    for (Index row = 0; row < p.rows; row += kRowsAtOnce<Math>) {
      const Range rows{row, lesser(row + kRowsAtOnce<Math>, p.rows)};
      for (Index i = 0; i < length(rows) * kPanelOutputs; ++i) totals[i] = Vec{};
      for (Index k = 0; k < p.depth; k += Math::kSpan)
        for (Index n = panel.begin; n < panel.end; n += kTileOutputs)
          multiply_span<Math, Format>(p, staging, n, rows, k, walk, totals + (n - first));
      finish(p, rows, panel, totals, walk.row_gap);
    }
  }
}

void multiply(const Problem& p, Range, Range outputs, char*) {
  with_math(p, [&](auto math, auto format) { multiply_as<decltype(math), decltype(format)>(p, outputs); });
}

}  // namespace
}  // namespace offroad::OFFROAD_ISA::dots
