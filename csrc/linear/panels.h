// Many rows of x. Vectors run across the rows, and each weight is broadcast, so that the weights need no
// transpose: a strip of their rows is unpacked into L1, and meets every panel of x that is in L2.
//
// A step is four bytes of a row: a float, or a pair of bf16 or of 16-bit integers. Panels and totals are laid out
// [column][row].
#pragma once

#include "linear/staging.h"

namespace offroad::OFFROAD_ISA::panels {

constexpr int kVectors = 2, kRows = kVectors * kLanes, kStrip = kRegisters == 32 ? 12 : 6;
constexpr Index kOutputs = 192, kOutputStep = 48;  // whole strips, and whole vectors
constexpr Index kBlockRows = kLanes == 16 ? 256 : 128, kSteps = 256, kStripPitch = kSteps + 16;

// Integers are faster than floats with AVX2, which has spare ports for the sums, and with AVX-512 only by VNNI.
// A lane sums 2 * kSteps products of up to 128 * 32767, which just fit.
static bool uses_shorts(const Problem& p) {
  return (kLanes == 8 || (kLanes == 16 && p.has_byte_products)) && p.scales.data && p.x.dtype != DType::f32;
}

static Index count_steps(const Problem& p) { return padded_depth(p) / (uses_pairs(p) || uses_shorts(p) ? 2 : 1); }

// A staged panel is its steps, then the scale of each kSteps of them.
static Index count_columns(const Problem& p) { return count_steps(p) + ceil_div(count_steps(p), kSteps); }

static size_t staged_bytes(const Problem& p) { return round_up(p.rows, kRows) * count_columns(p) * sizeof(float); }

static size_t scratch_bytes(const Problem& p) {
  return ((kOutputs + kLanes) * lesser(round_up(p.rows, kRows), kBlockRows) + kStrip * kStripPitch) * sizeof(float);
}

// The steps of an int4 bundle take its groups in turn, so the groups that pad a row lie all through its last bundle.
// This closes up `count` steps from `first` on over them, and returns how many are left.
static Index drop_padding(const Problem& p, Index first, Index count, float* steps) {
  const Index groups = ceil_div(p.depth % kBundle, kGroup), turns = uses_shorts(p) ? kGroup / 2 : kGroup;
  if (p.format != Weights::int4 || groups == 0 || first + count < count_steps(p)) return count;
  float* last = steps + count - turns * kGroups;
  for (Index turn = 1; turn < turns; ++turn) __builtin_memmove(last + turn * groups, last + turn * kGroups, kGroups * sizeof(float));
  return count - turns * (kGroups - groups);
}

// Stages one vector's worth of rows.
static void stage(const Problem& p, Index group) {
  const Index first = group * kLanes, steps = count_steps(p);
  float* panel = reinterpret_cast<float*>(p.staged) + first / kRows * kRows * count_columns(p) + first % kRows;
  for (Index step = 0; step < steps; step += kSteps) {
    alignas(64) float rows[kLanes][kStripPitch], span[2 * kSteps], scales[kLanes] = {};
    const Index count = lesser(kSteps, steps - step);
    for (Index i = 0; i < kLanes; ++i) {
      if (first + i >= p.rows) {
        fill_zero(rows[i], count);
      } else if (uses_pairs(p)) {
        read_items(p, first + i, 2 * step, 2 * count, span);
        store_row<BF16>(reinterpret_cast<char*>(rows[i]), 2, 2 * count, span, 1);
      } else if (uses_shorts(p)) {
        read_items(p, first + i, 2 * step, 2 * count, span);
        if (p.format == Weights::int4) order_in_pairs(span, 2 * count);
        scales[i] = to_shorts(span, 2 * count, 32767, reinterpret_cast<char*>(rows[i]), p.multipliers.data ? 1 : 0, largest_sum(p));
      } else {
        read_items(p, first + i, step, count, rows[i]);
        order_as_unpacked(p, rows[i], count);
      }
      drop_padding(p, step, count, rows[i]);
    }
    for (Index i = 0; i < count; i += kLanes) transpose(rows[0] + i, kStripPitch, panel + (step + i) * kRows, kRows);
    store(panel + (steps + step / kSteps) * kRows, load(scales));
  }
}

// The next strip's weights, fetched down its rows while this one is multiplied. Each sweep is `pace` bytes further along.
constexpr int kFetchedRows = 3, kUnrolledSteps = 4, kSweepSteps = kStrip / kFetchedRows * kUnrolledSteps;

struct Upcoming {
  const char* column;
  Index row_gap, pace;
};

template <class Math, int V>
__attribute__((noinline)) static void multiply_strip(const float* strip, const float* panel, const float* scales,
                                                     Index steps, bool is_first, float* totals, Upcoming& upcoming) {
  using Operand = typename Math::Operand;
  typename Math::Sum sums[kStrip][V] = {};
  const char *column = upcoming.column, *line = column;
  for (Index done = kUnrolledSteps; done <= steps; done += kUnrolledSteps, strip += kUnrolledSteps, panel += kUnrolledSteps * kRows) {
    UNROLL for (int step = 0; step < kUnrolledSteps; ++step) {
      if (step < kFetchedRows) __builtin_prefetch(line, 0, 2), line += upcoming.row_gap;
      Operand x[V];
      UNROLL for (int i = 0; i < V; ++i) x[i] = read<Operand>(panel + step * kRows + i * kLanes);
      UNROLL for (int n = 0; n < kStrip; ++n) {
        const Operand weight = Math::broadcast(strip + n * kStripPitch + step);
        UNROLL for (int i = 0; i < V; ++i) sums[n][i] = Math::multiply_add(sums[n][i], weight, x[i]);
      }
    }
    if (done % kSweepSteps == 0) line = column += upcoming.pace;
  }
  upcoming.column = column;
  UNROLL for (int n = 0; n < kStrip; ++n) {
    UNROLL for (int i = 0; i < V; ++i) {
      float* total = totals + n * kRows + i * kLanes;
      Vec sum = __builtin_convertvector(held(sums[n][i]), Vec);  // unheld, GCC spills the sums in the loop
      if constexpr (Math::kScaled) sum *= load(scales + i * kLanes);
      store(total, is_first ? sum : sum + load(total));
    }
  }
}

// A strip that overhangs the weights repeats their last row.
template <class Math, class Format>
static void unpack_strip(const Problem& p, Index first, Range items, float* strip) {
  using Operand = typename Math::Operand;
  const Index whole = Format::kBits == 4 ? items.end : lesser(items.end, p.depth / kBlock * kBlock);
  for (Index n = 0; n < kStrip; ++n) {
    const Index output = lesser(first + n, p.outputs - 1);
    const char* row = p.weight.data + output * p.weight.row;
    const char* multipliers = kHasMultipliers<Format> ? p.multipliers.data + output * p.multipliers.row : row;
    Operand* to = reinterpret_cast<Operand*>(strip + n * kStripPitch);
    const auto unpack_block = [&](const char* block, Index item) __attribute__((always_inline)) {
      UNROLL for (Index k = 0; k < kBlock; k += 2 * kLanes) {
        Operand parts[2 * kLanes / Math::kItems];
        Format::unpack(block, multipliers + multipliers_before<Format>(item), k, parts);
        for (const Operand& part : parts) write(to++, part);
      }
    };
    for (Index item = items.begin; item < whole; item += kBlock) unpack_block(row + item * Format::kBits / 8, item);
    if (whole < items.end) {
      char padded[kBlock * sizeof(float)] = {};
      __builtin_memcpy(padded, row + whole * Format::kBits / 8, (p.depth - whole) * Format::kBits / 8);
      unpack_block(padded, whole);
    }
  }
}

// `totals` must be readable for a whole number of vectors of outputs.
static void finish(const Problem& p, Range rows, Range outputs, const float* totals) {
  for (Index group = 0; group < length(rows); group += kLanes) {
    for (Index first = outputs.begin; first < outputs.end; first += kLanes) {
      const Index count = lesser(kLanes, outputs.end - first);
      const Vec scales = per_output(p.scales, first, count, 1), bias = per_output(p.bias, first, count, 0);
      Vec tile[kLanes];
      UNROLL for (int n = 0; n < kLanes; ++n) tile[n] = load(totals + (first - outputs.begin + n) * kRows + group);
      transpose(tile);
      with_format(p.out.dtype, [&](auto format) {
        for (Index m = 0; m < lesser(kLanes, length(rows) - group); ++m) {
          const Vec y = tile[m] * scales + bias;
          char* to = p.out.data + (rows.begin + group + m) * p.out.row + first * p.out.column;
          if (count == kLanes) format.store(to, y);
          else store_row(p.out.dtype, to, p.out.column, count, reinterpret_cast<const float*>(&y));
        }
      });
    }
  }
}

template <class Math, class Format>
static void multiply_block(const Problem& p, Range rows, Range outputs, float* strip, float* totals) {
  constexpr Index kItems = Math::kItems / kLanes, kPanelTotals = (kOutputs + kLanes) * kRows;
  const Index steps = count_steps(p), columns = count_columns(p);
  for (Index step = 0; step < steps; step += kSteps) {
    const Index count = lesser(kSteps, steps - step);
    for (Index first = outputs.begin; first < outputs.end; first += kStrip) {
      unpack_strip<Math, Format>(p, first, {step * kItems, (step + count) * kItems}, strip);
      Index left = count;
      if constexpr (Format::kBits == 4)
        for (Index n = 0; n < kStrip; ++n) left = drop_padding(p, step, count, strip + n * kStripPitch);

      Index next = first + kStrip, next_step = step;
      if (next >= outputs.end) next = step + kSteps < steps ? outputs.begin : outputs.end, next_step = step + kSteps < steps ? step + kSteps : 0;
      const Index bytes = lesser(kSteps, steps - next_step) * kItems * Format::kBits / 8;
      Upcoming upcoming{p.weight.data + lesser(next, p.outputs - 1) * p.weight.row + next_step * kItems * Format::kBits / 8, p.weight.row,
                        lesser(64, ceil_div(bytes, left / kSweepSteps * ceil_div(length(rows), kRows)))};

      for (Index row = rows.begin; row < rows.end; row += kRows) {
        const float* staged = reinterpret_cast<const float*>(p.staged) + row * columns;
        const float *panel = staged + step * kRows, *scales = staged + (steps + step / kSteps) * kRows;
        float* sums = totals + (row - rows.begin) / kRows * kPanelTotals + (first - outputs.begin) * kRows;
        if (rows.end - row > kLanes) multiply_strip<Math, 2>(strip, panel, scales, left, step == 0, sums, upcoming);
        else multiply_strip<Math, 1>(strip, panel, scales, left, step == 0, sums, upcoming);
      }
    }
  }
  for (Index row = rows.begin; row < rows.end; row += kRows, totals += kPanelTotals)
    finish(p, {row, lesser(row + kRows, rows.end)}, outputs, totals);
}

static void multiply(const Problem& p, Range rows, Range outputs, char* scratch) {
  float *strip = reinterpret_cast<float*>(scratch), *totals = strip + kStrip * kStripPitch;
  for (Index first = outputs.begin; first < outputs.end; first += kOutputs) {
    const Range block{first, lesser(first + kOutputs, outputs.end)};
    if (uses_pairs(p)) {
      if constexpr (kHasPairMath) multiply_block<PairMath, PairWeights>(p, rows, block, strip, totals);
    } else if (uses_shorts(p)) {
      const auto multiply_as = [&](auto math) {
        using Math = decltype(math);
        if (p.format == Weights::int4) multiply_block<Math, Int4Weights>(p, rows, block, strip, totals);
        else if (p.format == Weights::int8) multiply_block<Math, Int8Weights>(p, rows, block, strip, totals);
        else if (p.format == Weights::int6) multiply_block<Math, Int6Weights>(p, rows, block, strip, totals);
        else multiply_block<Math, GroupedInt8Weights>(p, rows, block, strip, totals);
      };
      if constexpr (kLanes > 4) {
        if (p.has_byte_products) multiply_as(ShortMath<kHasVnni>{});
        else if constexpr (kLanes == 8) multiply_as(ShortMath<false>{});
      }
    } else {
      with_weights(p.format, [&](auto format) { multiply_block<FloatMath, decltype(format)>(p, rows, block, strip, totals); });
    }
  }
}

}  // namespace offroad::OFFROAD_ISA::panels
