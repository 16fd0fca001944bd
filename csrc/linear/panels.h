// Many rows of x. Vectors run across the rows, and each weight is broadcast, so that the weights need no
// transpose: a strip of their rows is unpacked into L1, and meets every panel of x that is in L2.
//
// A step is four bytes of a row: a float, or a pair of bf16. Panels and totals are laid out [column][row].
#pragma once

#include "linear/staging.h"

namespace offroad::OFFROAD_ISA::panels {

constexpr int kVectors = 2, kRows = kVectors * kLanes, kStrip = kRegisters == 32 ? 12 : 6;
constexpr Index kOutputs = 192, kOutputStep = 48;  // whole strips, and whole vectors
constexpr Index kBlockRows = kLanes == 16 ? 256 : 128, kSteps = 256, kStripPitch = kSteps + 16;

static Index count_steps(const Problem& p) { return padded_depth(p) / (uses_pairs(p) ? 2 : 1); }

static size_t staged_bytes(const Problem& p) { return round_up(p.rows, kRows) * count_steps(p) * sizeof(float); }

static size_t scratch_bytes(const Problem& p) {
  return ((kOutputs + kLanes) * lesser(round_up(p.rows, kRows), kBlockRows) + kStrip * kStripPitch) * sizeof(float);
}

// Stages one vector's worth of rows.
static void stage(const Problem& p, Index group) {
  const Index first = group * kLanes, steps = count_steps(p), items = uses_pairs(p) ? 2 : 1;
  float* panel = reinterpret_cast<float*>(p.staged) + first / kRows * kRows * steps + first % kRows;
  for (Index step = 0; step < steps; step += kSteps) {
    alignas(64) float rows[kLanes][kStripPitch], span[2 * kSteps];
    const Index count = lesser(kSteps, steps - step);
    for (Index i = 0; i < kLanes; ++i) {
      if (first + i >= p.rows) {
        fill_zero(rows[i], count);
      } else if (uses_pairs(p)) {
        read_items(p, first + i, step * items, count * items, span);
        store_row<BF16>(reinterpret_cast<char*>(rows[i]), 2, count * items, span, 1);
      } else {
        read_items(p, first + i, step, count, rows[i]);
        order_as_unpacked(p, rows[i], count);
      }
    }
    for (Index i = 0; i < count; i += kLanes) transpose(rows[0] + i, kStripPitch, panel + (step + i) * kRows, kRows);
  }
}

// The next strip's weights, fetched a line at a time while this one is multiplied.
struct Upcoming {
  const char* line;
  Index left, lines, row_gap, rows;

  void fetch() {
    if (rows == 0) return;
    __builtin_prefetch(line, 0, 2);
    line += 64;
    if (--left == 0) left = lines, line += row_gap, --rows;
  }
};

template <class Math, int V>
__attribute__((noinline)) static void multiply_strip(const float* strip, const float* panel, Index steps, bool is_first,
                                                     float* totals, Upcoming& shared) {
  using Operand = typename Math::Operand;
  Upcoming upcoming = shared;
  Vec sums[kStrip][V] = {};
  for (const float* end = strip + steps; strip < end; strip += 4, panel += 4 * kRows) {
    UNROLL for (int step = 0; step < 4; ++step) {
      if (step < 3) upcoming.fetch();
      Operand x[V];
      UNROLL for (int i = 0; i < V; ++i) x[i] = read<Operand>(panel + step * kRows + i * kLanes);
      UNROLL for (int n = 0; n < kStrip; ++n) {
        const Operand weight = Math::broadcast(strip + n * kStripPitch + step);
        UNROLL for (int i = 0; i < V; ++i) sums[n][i] = Math::multiply_add(sums[n][i], weight, x[i]);
      }
    }
  }
  shared = upcoming;
  UNROLL for (int n = 0; n < kStrip; ++n) {
    UNROLL for (int i = 0; i < V; ++i) {
      float* total = totals + n * kRows + i * kLanes;
      store(total, is_first ? sums[n][i] : sums[n][i] + load(total));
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
    const char* multipliers = Format::kBits == 4 ? p.multipliers.data + output * p.multipliers.row : row;
    Operand* to = reinterpret_cast<Operand*>(strip + n * kStripPitch);
    const auto unpack_block = [&](const char* block, Index item) __attribute__((always_inline)) {
      UNROLL for (Index k = 0; k < kBlock; k += 2 * kLanes) {
        Operand parts[2 * kLanes / Math::kItems];
        Format::unpack(block, multipliers + item / kBundle * kGroups * 2, k, parts);
        for (const Operand& part : parts) write(to++, part);
      }
    };
    for (Index item = items.begin; item < whole; item += kBlock) unpack_block(row + item * Format::kBits / 8, item);
    if (whole < items.end) {
      char padded[kBlock * sizeof(float)] = {};
      __builtin_memcpy(padded, row + whole * Format::kBits / 8, (p.depth - whole) * Format::kBits / 8);
      unpack_block(padded, 0);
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
  const Index steps = count_steps(p);
  for (Index step = 0; step < steps; step += kSteps) {
    const Index count = lesser(kSteps, steps - step);
    for (Index first = outputs.begin; first < outputs.end; first += kStrip) {
      unpack_strip<Math, Format>(p, first, {step * kItems, (step + count) * kItems}, strip);

      Index next = first + kStrip, next_step = step;
      if (next >= outputs.end) next = step + kSteps < steps ? outputs.begin : outputs.end, next_step = step + kSteps < steps ? step + kSteps : 0;
      const Index lines = ceil_div(lesser(kSteps, steps - next_step) * kItems * Format::kBits / 8, 64);
      Upcoming upcoming{p.weight.data + lesser(next, p.outputs - 1) * p.weight.row + next_step * kItems * Format::kBits / 8,
                        lines, lines, p.weight.row - 64 * lines, lesser(kStrip, p.outputs - next)};

      for (Index row = rows.begin; row < rows.end; row += kRows) {
        const float* panel = reinterpret_cast<const float*>(p.staged) + row * steps + step * kRows;
        float* sums = totals + (row - rows.begin) / kRows * kPanelTotals + (first - outputs.begin) * kRows;
        if (rows.end - row > kLanes) multiply_strip<Math, 2>(strip, panel, count, step == 0, sums, upcoming);
        else multiply_strip<Math, 1>(strip, panel, count, step == 0, sums, upcoming);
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
    } else {
      with_weights(p.format, [&](auto format) { multiply_block<FloatMath, decltype(format)>(p, rows, block, strip, totals); });
    }
  }
}

}  // namespace offroad::OFFROAD_ISA::panels
