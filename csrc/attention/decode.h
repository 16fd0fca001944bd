// Attention for a few query rows per KV head. Vectors run along the head dimension, and keys and
// values are converted in registers, straight from the cache.
//
// Rows go in bundles of R. A bundle's scores are laid out [key][row], so lane i belongs to row i % R.
#pragma once

#include "attention/rows.h"

namespace offroad::OFFROAD_ISA {

constexpr int kDecodeKeys = 16;  // a block of the streaming softmax; twice that for bundles of kManyRows
constexpr int kSums = kRegisters / 2;

struct DecodeScratch {
  float *queries, *sums, *staged, *angles;
  Vec *maxima, *totals, *slopes;

  DecodeScratch(Arena& arena, const Widths& w, Index rows)
      : queries(arena.take(rows * w.query)),
        sums(arena.take(rows * w.value)),
        staged(arena.take(kDecodeKeys * w.staged)),
        angles(arena.take(2 * w.key)),
        maxima(arena.take<Vec>(rows)),
        totals(arena.take<Vec>(rows)),
        slopes(arena.take<Vec>(rows)) {}
};

// One head's keys or values in a block, and as many rows to fetch meanwhile.
struct Stream {
  char* const* rows;
  char* const* ahead;  // null if there is nothing to fetch
  Index offset;
};

template <class Format, int R>
static void score_block(const float* queries, Index width, Stream keys, Index count, float* scores) {
  constexpr int kKeys = kSums / R;
  for (Index first = 0; first < count; first += kKeys) {
    const char* key[kKeys];
    UNROLL for (int j = 0; j < kKeys; ++j) key[j] = keys.rows[first + j] + keys.offset;

    Vec sums[kSums] = {};
    Index d = 0;
    for (; d + 2 * kLanes <= width; d += 2 * kLanes) {
      UNROLL for (int j = 0; j < kKeys; ++j) {
        if (keys.ahead) prefetch(keys.ahead[first + j] + d * kSize<Format>, 2 * kLanes * kSize<Format>);
        Vec a, b;
        load_pair<Format>(key[j] + d * kSize<Format>, a, b);
        if constexpr (R > 1) a = held(a), b = held(b);
        UNROLL for (int r = 0; r < R; ++r) sums[j * R + r] += a * load(queries + r * width + d);
        UNROLL for (int r = 0; r < R; ++r) sums[j * R + r] += b * load(queries + r * width + d + kLanes);
      }
    }
    if (d < width) {
      UNROLL for (int j = 0; j < kKeys; ++j) {
        if (keys.ahead) prefetch(keys.ahead[first + j] + d * kSize<Format>, 1);
        const Vec a = Format::load(key[j] + d * kSize<Format>);
        UNROLL for (int r = 0; r < R; ++r) sums[j * R + r] += a * load(queries + r * width + d);
      }
    }
    UNROLL for (int i = 0; i < kSums; i += kLanes) store(scores + first * R + i, sum_each(sums + i));
  }
}

// The same by bf16 products.
template <int R>
static void score_pairs(const float* queries, Index width, Stream keys, Index count, float factor, float* scores) {
  constexpr int kKeys = kSums / R;
  for (Index first = 0; first < count; first += kKeys) {
    Vec sums[kSums] = {};
    for (Index d = 0; d < width / 2; d += kLanes) {
      UVec query[R];
      UNROLL for (int r = 0; r < R; ++r) query[r] = read<UVec>(queries + r * width + d);
      UNROLL for (int j = 0; j < kKeys; ++j) {
        if (keys.ahead) prefetch(keys.ahead[first + j] + 4 * d, sizeof(UVec));
        const UVec key = read<UVec>(keys.rows[first + j] + keys.offset + 4 * d);
        UNROLL for (int r = 0; r < R; ++r) sums[j * R + r] = PairMath::multiply_add(sums[j * R + r], key, query[r]);
      }
    }
    UNROLL for (int i = 0; i < kSums; i += kLanes) store(scores + first * R + i, sum_each(sums + i) * factor);
  }
}

// Eight rows and 16 lanes: a vector takes four words from each of four queries, and meets the same four words of a key
// in each quarter. That leaves a sixth of the work of summing across vectors.
constexpr int kManyRows = 8;

// Reorders a bundle's queries to [four words][row][word], by way of `spare`.
static inline void interleave_queries(float* queries, Index width, Index words, float* spare) {
  for (int r = 0; r < kManyRows; ++r)
    for (Index d = 0; d < words; d += 4) __builtin_memcpy(spare + d * kManyRows + 4 * r, queries + r * width + d, 16);
  __builtin_memcpy(queries, spare, words * kManyRows * sizeof(float));
}

INLINE Vec in_each_quarter(const char* words) {
#ifdef OFFROAD_ISA_AVX512
  return _mm512_maskz_broadcast_f32x4(0xffff, read<__m128>(words));
#else
  Vec lanes;
  UNROLL for (int i = 0; i < kLanes; ++i) lanes[i] = read<float>(words + i % 4 * 4);
  return lanes;
#endif
}

INLINE Vec add_neighbours(Vec a, Vec b) { return shuffle<Alternate<0>>(a, b) + shuffle<Alternate<1>>(a, b); }

template <class Math>
static void score_interleaved(const float* queries, Index words, Stream keys, Index count, float factor, float* scores) {
  using Operand = typename Math::Operand;
  constexpr int kKeys = 8;
  for (Index first = 0; first < count; first += kKeys) {
    const char* key[kKeys];
    UNROLL for (int j = 0; j < kKeys; ++j) key[j] = keys.rows[first + j] + keys.offset;
    Vec sums[kKeys][2] = {};
    for (Index line = 0; line < words; line += 16) {
      if (keys.ahead) UNROLL for (int j = 0; j < kKeys; ++j) prefetch(keys.ahead[first + j] + 4 * line, 1);
      UNROLL for (Index d = line; d < line + 16; d += 4) {
        const Operand query[] = {held(read<Operand>(queries + d * kManyRows)), held(read<Operand>(queries + d * kManyRows + kLanes))};
        UNROLL for (int j = 0; j < kKeys; ++j) {
          const Operand items = (Operand)in_each_quarter(key[j] + 4 * d);
          UNROLL for (int i = 0; i < 2; ++i) sums[j][i] = Math::multiply_add(sums[j][i], items, query[i]);
        }
      }
    }
    UNROLL for (int j = 0; j < kKeys; j += 2)
      store(scores + (first + j) * kManyRows,
            add_neighbours(add_neighbours(sums[j][0], sums[j][1]), add_neighbours(sums[j + 1][0], sums[j + 1][1])) * factor);
  }
}

// sums = sums * decay + weights x values, for columns from `d` on, N vectors at a time. Rows past `Used` are padding.
template <class Format, int R, int Used = R, int N = (Used == 6 ? 4 : kSums / R > 8 ? 8 : kSums / R)>
static void weigh_block(float* sums, Index width, Vec decay, const float* weights, Stream values, Index count,
                        Index d = 0) {
  for (; d + N * kLanes <= width; d += N * kLanes) {
    Vec sum[Used][N];
    UNROLL for (int r = 0; r < Used; ++r)
      UNROLL for (int n = 0; n < N; ++n) sum[r][n] = load(sums + r * width + d + n * kLanes) * decay[r];

    const Index offset = values.offset + d * kSize<Format>;
    const auto add_keys = [&](auto fetch) __attribute__((always_inline)) {
      for (Index j = 0; j < count; ++j) {
        if constexpr (fetch) prefetch(values.ahead[j] + d * kSize<Format>, N * kLanes * kSize<Format>);
        const char* row = values.rows[j] + offset;
        Vec value[N];
        if constexpr (N == 1) value[0] = Format::load(row);
        UNROLL for (int n = 0; n + 1 < N; n += 2)
          load_pair<Format>(row + n * kLanes * kSize<Format>, value[n], value[n + 1]);
        UNROLL for (int r = 0; r < Used; ++r) {
          const Vec weight = splat(weights[j * R + r]);
          UNROLL for (int n = 0; n < N; ++n) sum[r][n] += weight * value[n];
        }
      }
    };
    if (values.ahead && d * kSize<Format> % 64 == 0) add_keys(std::true_type{});
    else add_keys(std::false_type{});

    UNROLL for (int r = 0; r < Used; ++r)
      UNROLL for (int n = 0; n < N; ++n) store(sums + r * width + d + n * kLanes, sum[r][n]);
  }
  if constexpr (N > 1)
    if (d < width) weigh_block<Format, R, Used, N / 2>(sums, width, decay, weights, values, count, d);
}

// Turns a block's scores into weights, in place. Returns the decay of what came before.
template <int R>
static Vec soften_block(const Problem& p, float* scores, Range keys, const Lanes& lanes, bool masked, Vec slope,
                        Vec& maximum, Vec& total) {
  const Index count = round_up(length(keys) * R, kLanes);
  const bool biased = has_bias(p);
  IVec key;
  UNROLL for (int i = 0; i < kLanes; ++i) key[i] = i / R;
  key += int32_t(keys.begin);

  Vec highest = splat(-kInfinity);
  for (Index i = 0; i < count; i += kLanes, key += kLanes / R) {
    Vec score = load(scores + i);
    if (biased) score = bias(p, score, key, lanes, slope);
    if (masked) score = mask(score, key, lanes);
    store(scores + i, score);
    highest = max(score, highest);
  }
  Vec decay, added{};
  const Vec offset = raise_maximum(maximum, fold_max<R>(highest), decay);
  for (Index i = 0; i < count; i += kLanes) {
    const Vec weight = exp2(load(scores + i) - offset);
    store(scores + i, weight);
    added += weight;
  }
  total = total * decay + added;
  return decay;
}

// The slots of one block. Spare entries repeat the last slot, so kernels may read whole groups.
template <int Keys>
struct Block {
  char *keys[Keys], *values[Keys];

  void find(const Problem& p, const Sequence& s, Index first, Index end) {
    const Index count = lesser(Keys, end - first);
    locate(p, s, s.k_start + first, count, keys, values);
    for (Index i = count; i < Keys; ++i) keys[i] = keys[count - 1], values[i] = values[count - 1];
  }
};

// Deals out the rows of the next block in address order, whatever order they will be used in:
// the hardware's own prefetcher then joins in.
template <int Keys>
struct Lookahead {
  const Block<Keys>& block;
  Range heads;
  Index key = 0, head = heads.begin;

  void deal(const Problem& p, Block<Keys>& share) {
    const bool token_major = p.k.head < p.k.token;
    for (Index i = 0; i < Keys; ++i) {
      share.keys[i] = block.keys[key] + head * p.k.head;
      share.values[i] = block.values[key] + head * p.v.head;
      if (token_major ? ++head == heads.end : ++key == Keys) {
        if (token_major) head = heads.begin, ++key;
        else key = 0, ++head;
      }
    }
  }
};

template <class Format>
INLINE void load_pairs(const char* from, Index count, float factor, float* to) {
  for (Index d = 0; d < count; d += 2 * kLanes) {
    Vec a, b;
    load_pair<Format>(from + d * kSize<Format>, a, b);
    store(to + d, a * factor), store(to + d + kLanes, b * factor);
  }
}

template <class Format>
INLINE void store_pairs(char* to, Index count, float factor, const float* from) {
  for (Index d = 0; d < count; d += 2 * kLanes)
    store_pair<Format>(to + d * kSize<Format>, load(from + d) * factor, load(from + d + kLanes) * factor);
}

// With Staged, each block is first copied to fp32 rows: for layouts that cannot be read in place.
template <class Format, int R, bool Staged>
static void decode(const Problem& p, const Task& task, char* memory) {
  constexpr bool kInterleaves = R == kManyRows;
  constexpr int kKeys = kDecodeKeys * (1 + kInterleaves);
  const Sequence& s = p.sequences[task.sequence];
  const Widths w(p);
  const Index rows = length(task.rows), bundles = ceil_div(rows, R), padded = bundles * R;
  Arena arena{memory};
  const DecodeScratch scratch(arena, w, length(task.heads) * padded);

  Lanes lanes[kDecodeRows / 4];
  for (Index row = 0; row < padded; ++row) {
    const Index token = lesser(row, rows - 1) / p.group;
    for (int lane = row % R; lane < kLanes; lane += R) lanes[row / R].set(lane, p, task, token);
  }
  const Range unmasked{visible(p, s, s.q_len - 1).begin, visible(p, s, Index{0}).end};

  // Moving rows in and out is half of a short sequence's time, so the usual ones go straight in pairs.
  const bool is_paired = !Staged && w.query % (2 * kLanes) == 0 && w.value % (2 * kLanes) == 0;
  const bool by_pair_products = kMayUsePairs && kPairsAlternate<Format> && uses_pairs(p);
  const bool is_plain = is_paired && !p.cos.data && p.q.item == kSize<Format>;
  const bool is_final = is_paired && !task.partial && !p.sinks.data && !p.lse.data;
  for (Index head = task.heads.begin, i = 0; head < task.heads.end; ++head) {
    const float factor = query_factor(p, task.sequence, head);
    Row row(p, 0);
    for (Index r = 0; r < padded; ++r, ++i, row.advance(p)) {
      float* query = scratch.queries + i * w.query;
      if (r < rows && by_pair_products) {
        load_query_pairs(p, w, s, head, row, query, scratch.angles);
      } else if (r < rows && is_plain) {
        load_pairs<Format>(at(p.q, s.q_outer, s.q_start + row.token, head * p.group + row.member), w.query, factor, query);
      } else {
        if (r < rows) load_query(p, w, s, head, row, factor, query, scratch.angles);
        else fill_zero(query, w.query);
        if (kPairsAlternate<Format>) reorder_pairs<Alternate>(query, w.query);
      }
      fill_zero(scratch.sums + i * w.value, w.value);
      if (r % R == 0) scratch.maxima[i] = splat(-kInfinity), scratch.totals[i] = scratch.slopes[i] = Vec{};
      if (p.alibi.data)
        for (int lane = r % R; lane < kLanes; lane += R)
          scratch.slopes[i - r % R][lane] = slope_of(p, task.sequence, head, row);
    }
  }

  const Index words = by_pair_products ? w.query / 2 : w.query;
  for (Index i = 0; kInterleaves && i < length(task.heads) * padded; i += R)
    interleave_queries(scratch.queries + i * w.query, w.query, words, scratch.staged);

  Block<kKeys> blocks[2], staged, ahead;
  if constexpr (Staged) {
    for (Index i = 0; i < kKeys; ++i) {
      staged.keys[i] = reinterpret_cast<char*>(scratch.staged + i * w.staged);
      staged.values[i] = staged.keys[i] + w.key * sizeof(float);
    }
  }
  if (length(task.keys) > 0) blocks[0].find(p, s, task.keys.begin, task.keys.end);
  for (Index first = task.keys.begin, turn = 0; first < task.keys.end; first += kKeys, turn ^= 1) {
    const Range keys{first, lesser(first + kKeys, task.keys.end)};
    const Block<kKeys>& block = blocks[turn];
    Block<kKeys>& next = blocks[turn ^ 1];
    const bool has_next = keys.end < task.keys.end;
    if (has_next) next.find(p, s, keys.end, task.keys.end);
    const bool masked = length(keys) < kKeys || keys.begin < unmasked.begin || keys.end > unmasked.end;

    Lookahead<kKeys> lookahead{next, task.heads};
    for (Index head = task.heads.begin, i = 0; head < task.heads.end; ++head) {
      if (has_next) lookahead.deal(p, ahead);
      Stream k{block.keys, has_next ? ahead.keys : nullptr, head * p.k.head};
      Stream v{block.values, has_next ? ahead.values : nullptr, head * p.v.head};
      if constexpr (Staged) {
        stage(p, w, block.keys, block.values, length(keys), head, scratch.staged);
        k = {staged.keys, nullptr, 0}, v = {staged.values, nullptr, 0};
      }
      for (Index bundle = 0; bundle < bundles; ++bundle, i += R, k.ahead = v.ahead = nullptr) {
        alignas(64) float scores[kKeys * R];
        const float* queries = scratch.queries + i * w.query;
        const float factor = by_pair_products ? query_factor(p, task.sequence, head) : 1;
        if constexpr (kInterleaves)
          score_interleaved<std::conditional_t<kPairsAlternate<Format>, PairMath, FloatMath>>(queries, words, k, length(keys), factor, scores);
        else if (!by_pair_products) score_block<Format, R>(queries, w.query, k, length(keys), scores);
        else if constexpr (kMayUsePairs) score_pairs<R>(queries, w.query, k, length(keys), factor, scores);
        const Vec decay = soften_block<R>(p, scores, keys, lanes[bundle], masked, scratch.slopes[i],
                                          scratch.maxima[i], scratch.totals[i]);
        const auto weigh = [&](auto used) __attribute__((always_inline)) {
          weigh_block<Format, R, kInterleaves ? used : R>(scratch.sums + i * w.value, w.value, decay, scores, v, length(keys));
        };
        if (!kInterleaves || rows - bundle * R >= R) weigh(std::integral_constant<int, R>{});
        else if (rows - bundle * R == 7) weigh(std::integral_constant<int, 7>{});
        else weigh(std::integral_constant<int, 6>{});
      }
    }
  }

  for (Index head = task.heads.begin; head < task.heads.end; ++head) {
    Row row(p, 0);
    for (Index r = 0; r < rows; ++r, row.advance(p)) {
      const Index i = (head - task.heads.begin) * padded + r, lane = r % R;
      float* sum = scratch.sums + i * w.value;
      const float total = fold_sum<R>(scratch.totals[i - lane])[lane];
      if (is_final) {
        char* out = at(p.out, s.q_outer, s.q_start + row.token, head * p.group + row.member);
        store_pairs<Format>(out, w.value, total == 0 ? 0 : 1 / total, sum);
      } else {
        if (kPairsAlternate<Format>) reorder_pairs<Interleave>(sum, w.value);
        emit_row(p, task, head, row, sum, scratch.maxima[i - lane][lane], total);
      }
    }
  }
}

template <class Format, bool Staged = false>
static void decode_rows(const Problem& p, const Task& task, char* memory) {
  // Unless that would pad the rows further. Keys must be multiplied as they lie.
  if constexpr (kLanes == 16 && !Staged && (std::is_same_v<Format, F32> || (kMayUsePairs && kPairsAlternate<Format>)))
    if (round_up(length(task.rows), 4) % kManyRows == 0 && (p.dtype == DType::f32 || uses_pairs(p)))
      return decode<Format, kManyRows, Staged>(p, task, memory);
  switch (length(task.rows)) {
    case 1: return decode<Format, 1, Staged>(p, task, memory);
    case 2: return decode<Format, 2, Staged>(p, task, memory);
    default: return decode<Format, 4, Staged>(p, task, memory);
  }
}

static void decode(const Problem& p, const Task& task, char* memory) {
  const Index size = size_of(p.dtype);
  const bool in_place =
      !p.qv.data && p.k.item == size && p.v.item == size && p.dim % kLanes == 0 && p.dim_v % kLanes == 0;
  if (in_place && p.dtype == DType::f32) decode_rows<F32>(p, task, memory);
  else if (in_place && p.dtype == DType::bf16) decode_rows<BF16>(p, task, memory);
  else if (in_place && p.dtype == DType::f16) decode_rows<F16>(p, task, memory);
  else decode_rows<F32, true>(p, task, memory);
}

}  // namespace offroad::OFFROAD_ISA
