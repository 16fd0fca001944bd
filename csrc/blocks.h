// Moves 2-D blocks between tensors of any layout and rows of fp32 scratch, transposing in registers.
#pragma once

#include "formats.h"

namespace offroad::OFFROAD_ISA {

// N vectors hold kLanes columns of N rows, column after column. These shuffles sort them into rows and
// back. Step 1 merges the first two sources; each later step keeps what is merged and adds one more.
template <int Step>
constexpr int merge_lane(int lane, int source, int source_lane) {
  return source == Step ? kLanes + source_lane : Step == 1 && source == 0 ? source_lane : lane;
}
template <int N, int Row, int Step>
struct IntoRow {
  static constexpr int from(int i) { return merge_lane<Step>(i, (i * N + Row) / kLanes, (i * N + Row) % kLanes); }
};
template <int N, int Part, int Step>
struct IntoColumns {
  static constexpr int from(int i) { return merge_lane<Step>(i, (Part * kLanes + i) % N, (Part * kLanes + i) / N); }
};

template <template <int, int, int> class Pick, int N, int Result, int Step = N - 1>
INLINE Vec merged(const Vec (&in)[N]) {
  if constexpr (Step == 0) return in[0];
  else return shuffle<Pick<N, Result, Step>>(merged<Pick, N, Result, Step - 1>(in), in[Step]);
}

template <template <int, int, int> class Pick, int N, int Result = 0>
INLINE void regroup(const Vec (&in)[N], Vec (&out)[N]) {
  out[Result] = merged<Pick, N, Result>(in);
  if constexpr (Result + 1 < N) regroup<Pick, N, Result + 1>(in, out);
}

// Four rows need only shuffles within groups of four lanes, which are cheap everywhere, and one more for each row.
template <int Rows>
struct TransposeLanes {  // seen as a matrix of that many rows
  static constexpr int from(int i) { return i % Rows * (kLanes / Rows) + i / Rows; }
};

template <bool ToColumns>
INLINE void regroup_four(const Vec (&in)[4], Vec (&out)[4]) {
  UNROLL for (int i = 0; i < 4; ++i) out[i] = ToColumns ? shuffle<TransposeLanes<4>>(in[i], in[i]) : in[i];
  UNROLL for (int round = 0; round < 2; ++round) {
    const Vec a = out[0], b = out[1], c = out[2], d = out[3];
    out[0] = butterfly<1, 0>(a, b), out[1] = butterfly<1, 0>(c, d), out[2] = butterfly<1, 1>(a, b), out[3] = butterfly<1, 1>(c, d);
  }
  if constexpr (!ToColumns)
    UNROLL for (int i = 0; i < 4; ++i) out[i] = shuffle<TransposeLanes<kLanes / 4>>(out[i], out[i]);
}

template <class Format, int N, bool Store>
static inline void move_interleaved(char* data, Index columns, float* rows, Index pitch) {
  constexpr Index kBytes = kLanes * kSize<Format>;
  for (Index c = 0; c < columns; c += kLanes, data += N * kBytes) {
    Vec in[N], out[N];
    UNROLL for (int i = 0; i < N; ++i) in[i] = Store ? load(rows + i * pitch + c) : Format::load(data + i * kBytes);
    if constexpr (N == 4) regroup_four<Store>(in, out);
    else if constexpr (Store) regroup<IntoColumns>(in, out);
    else regroup<IntoRow>(in, out);
    UNROLL for (int i = 0; i < N; ++i) {
      if constexpr (Store) Format::store(data + i * kBytes, out[i]);
      else store(rows + i * pitch + c, out[i]);
    }
  }
}

template <class Format, bool Store>
static inline void move_transposed(char* data, Index column_stride, float* rows, Index pitch) {
  Vec tile[kLanes];
  UNROLL for (int i = 0; i < kLanes; ++i)
    tile[i] = Store ? load(rows + i * pitch) : Format::load(data + i * column_stride);
  transpose(tile);
  UNROLL for (int i = 0; i < kLanes; ++i) {
    if constexpr (Store) Format::store(data + i * column_stride, tile[i]);
    else store(rows + i * pitch, tile[i]);
  }
}

template <class Format, bool Store>
static void move_block(const Matrix& block, Index count, Index columns, float* rows, Index pitch) {
  constexpr Index kItem = kSize<Format>;
  const Index whole = columns / kLanes * kLanes;
  Index done = 0;  // rows whose whole vectors have been moved
  if (block.row == kItem && block.column == count * kItem && 2 <= count && count <= 4) {
    if (count == 2) move_interleaved<Format, 2, Store>(block.data, whole, rows, pitch);
    else if (count == 3) move_interleaved<Format, 3, Store>(block.data, whole, rows, pitch);
    else move_interleaved<Format, 4, Store>(block.data, whole, rows, pitch);
    done = count;
  } else if (block.row == kItem && block.column != kItem) {
    done = count / kLanes * kLanes;
    for (Index c = 0; c < whole; c += kLanes)
      for (Index r = 0; r < done; r += kLanes)
        move_transposed<Format, Store>(block.data + r * kItem + c * block.column, block.column, rows + r * pitch + c, pitch);
  }
  for (Index r = whole == columns ? done : 0; r < count; ++r) {
    const Index first = r < done ? whole : 0;
    char* item = block.data + r * block.row + first * block.column;
    if constexpr (Store) store_row<Format>(item, block.column, columns - first, rows + r * pitch + first, 1);
    else load_row<Format>(item, block.column, columns - first, rows + r * pitch + first, 1);
  }
}

template <class Use>
INLINE void with_float_format(DType dtype, Use use) {
  if (dtype == DType::bf16) use(BF16{});
  else if (dtype == DType::f16) use(F16{});
  else use(F32{});
}

// Reads `count` rows into scratch, `pitch` floats apart, and zero-fills the last vector of each.
static inline void load_block(const Matrix& block, Index count, Index columns, float* rows, Index pitch) {
  with_float_format(block.dtype, [&](auto format) { move_block<decltype(format), false>(block, count, columns, rows, pitch); });
}

static inline void store_block(const Matrix& block, Index count, Index columns, float* rows, Index pitch) {
  with_float_format(block.dtype, [&](auto format) { move_block<decltype(format), true>(block, count, columns, rows, pitch); });
}

}  // namespace offroad::OFFROAD_ISA
