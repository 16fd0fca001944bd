// The loops that take a whole row at a time.
#pragma once

#include "steps/pointwise.h"

namespace offroad::OFFROAD_ISA::loops {

// Calls use(first, count, items) for each chunk of a row. The last vector is filled up with `padding`.
template <class Use>
INLINE void in_chunks(const Row& row, Index size, float padding, Use use) {
  alignas(64) float buffer[kChunk];
  for (Index first = 0; first < size; first += kChunk) {
    const Index count = lesser(kChunk, size - first);
    const float* items = load_items(row, first, count, buffer);
    for (Index i = count; i % kLanes; ++i) buffer[i] = padding;
    use(first, count, items);
  }
}

static void sum(const Loop& loop, const Row* rows, Index size) {
  Vec total{};
  in_chunks(rows[1], size, 0, [&](Index, Index count, const float* items) {
    Vec part{};
    for (Index i = 0; i < count; i += kLanes) part += load(items + i);
    total += part;
  });
  float result[kLanes];
  store(result, fold_sum(total) / loop.divisor);
  store_items(rows[0], 0, 1, result);
}

static void sum_rows(const Loop& loop, const Row* rows, Range columns) {
  alignas(64) float buffer[kChunk], totals[kChunk];
  for (Index first = columns.begin; first < columns.end; first += kChunk) {
    const Index count = lesser(kChunk, columns.end - first);
    fill_zero(totals, count);
    for (Index row = 0; row < loop.depth; ++row) {
      const float* items = load_items({rows[1].data + row * loop.step, rows[1].step, rows[1].dtype}, first, count, buffer);
      for (Index i = 0; i < count; i += kLanes) store(totals + i, load(totals + i) + load(items + i));
    }
    for (Index i = 0; i < count; i += kLanes) store(totals + i, load(totals + i) / loop.divisor);
    store_items(rows[0], first, count, totals);
  }
}

static void softmax(const Row* rows, Index size) {
  Vec largest = splat(-kInfinity), total{};
  in_chunks(rows[1], size, -kInfinity, [&](Index, Index count, const float* items) {
    for (Index i = 0; i < count; i += kLanes) largest = max(load(items + i), largest);
  });
  largest = fold_max(largest);
  in_chunks(rows[1], size, -kInfinity, [&](Index, Index count, const float* items) {
    for (Index i = 0; i < count; i += kLanes) total += exp(load(items + i) - largest);
  });
  total = fold_sum(total);
  in_chunks(rows[1], size, -kInfinity, [&](Index first, Index count, const float* items) {
    alignas(64) float shares[kChunk];
    for (Index i = 0; i < count; i += kLanes) store(shares + i, exp(load(items + i) - largest) / total);
    store_items(rows[0], first, count, shares);
  });
}

// The result is integers, so floats are truncated first.
static void cumsum(const Row* rows, Index size) {
  uint64_t total = 0;
  for (Index i = 0; i < size; ++i) {
    if (!is_float(rows[1].dtype)) total += integer_at(rows[1], i);
    else if (const float x = load_item(rows[1].dtype, rows[1].at(i)); __builtin_fabsf(x) < 0x1p63f) total += Index(x);
    const Index value = total;
    store_items(rows[0], i, 1, &value);
  }
}

// In float32, with `depth` bins between operands 2 and 3.
static void histc(const Loop& loop, const Row* rows, Index size) {
  const float low = read<float>(rows[2].data), high = read<float>(rows[3].data);
  for (Index bin = 0; bin < loop.depth; ++bin) write(rows[0].at(bin), 0.0f);
  for (Index i = 0; i < size; ++i) {
    const float x = read<float>(rows[1].at(i));
    if (!(low <= x && x <= high)) continue;
    char* count = rows[0].at(lesser(Index((x - low) * float(loop.depth) / (high - low)), loop.depth - 1));
    write(count, read<float>(count) + 1);
  }
}

}  // namespace offroad::OFFROAD_ISA::loops
