// Causal depthwise convolution. In general, tokens are staged as fp32 rows of channels, behind their history.
#include "blocks.h"
#include "conv1d/direct.h"

namespace offroad::OFFROAD_ISA {
namespace {

using namespace conv1d;

constexpr Index kTile = 16;  // tokens staged at a time

struct Buffers {
  Index pitch;
  float *taps, *bias, *history, *tokens, *tail;

  Buffers(Arena& arena, const Problem& p)
      : pitch(p.block + 16),  // an odd count of cache lines avoids set conflicts
        taps(arena.take(p.width * pitch)),
        bias(arena.take(pitch)),
        history(arena.take((p.history + kTile) * pitch)),
        tokens(history ? history + p.history * pitch : nullptr),
        tail(arena.take(greater(p.state_columns, p.width) * pitch)) {}
};

Matrix rows_of(const Operand& x, Index outer, Index token, Range channels) {
  return {at(x, outer, token, 0) + channels.begin * x.item, x.token, x.item, x.dtype};
}

void load_history(const Problem& p, const Buffers& b, const Sequence& s, Range channels) {
  if (!s.has_history) return fill_zero(b.history, p.history * b.pitch);
  const Index first = lesser(p.history, p.state_columns - s.read_column);
  load_block(rows_of(p.state, s.slot, s.read_column, channels), first, length(channels), b.history, b.pitch);
  if (first < p.history)
    load_block(rows_of(p.state, s.slot, 0, channels), p.history - first, length(channels), b.history + first * b.pitch, b.pitch);
}

// The last `count` rows of (history, tokens), once the first tile is staged.
float* last_rows(const Buffers& b, const Problem& p, const Sequence& s, Index count, Range channels) {
  if (s.length <= kTile) return b.tokens + (s.length - count) * b.pitch;
  const Index old = greater(count - s.length, 0);
  __builtin_memcpy(b.tail, b.tokens - old * b.pitch, old * b.pitch * sizeof(float));
  load_block(rows_of(p.x, s.outer, s.start + s.length - (count - old), channels), count - old, length(channels),
             b.tail + old * b.pitch, b.pitch);
  return b.tail;
}

void save_states(const Problem& p, const Buffers& b, const Sequence& s, Range channels) {
  if (p.final.data)
    store_block(rows_of(p.final, s.number, 0, channels), p.width - 1, length(channels),
                last_rows(b, p, s, p.width - 1, channels), b.pitch);
  if (s.write_count == 0) return;
  float* rows = last_rows(b, p, s, s.write_count, channels);
  const Index first = lesser(s.write_count, p.state_columns - s.write_column);
  store_block(rows_of(p.state, s.slot, s.write_column, channels), first, length(channels), rows, b.pitch);
  if (first < s.write_count)
    store_block(rows_of(p.state, s.slot, 0, channels), s.write_count - first, length(channels), rows + first * b.pitch, b.pitch);
}

// Each output replaces its oldest tap. `next` is the tile to fetch meanwhile.
template <int Width>
void filter(const Buffers& b, float* rows, Index count, Index channels, bool silu, const Matrix& next) {
  const Index pitch = b.pitch;
  for (Index c = 0; c < channels; c += kLanes) {
    const Vec bias = load(b.bias + c);
    Vec taps[Width], window[Width];
    UNROLL for (int j = 0; j < Width; ++j) taps[j] = load(b.taps + j * pitch + c);
    UNROLL for (int j = 1; j < Width; ++j) window[j] = load(rows + (j - 1) * pitch + c);
    const char* ahead = next.data + c * next.column;
    for (Index t = 0; t < count; ++t) {
      __builtin_prefetch(ahead + t * next.row, 0, 2);
      UNROLL for (int j = 1; j < Width; ++j) window[j - 1] = window[j];
      window[Width - 1] = load(rows + (t + Width - 1) * pitch + c);
      Vec sum = bias;
      UNROLL for (int j = 0; j < Width; ++j) sum += taps[j] * window[j];
      store(rows + t * pitch + c, silu ? sum * sigmoid(sum) : sum);
    }
  }
}

// Any width. With ids, a tap counts only if its token has the output's id, and history has the first token's.
void filter_any(const Problem& p, const Buffers& b, float* rows, Range tokens, Index channels, const Index* ids) {
  for (Index t = tokens.begin; t < tokens.end; ++t, rows += b.pitch) {
    for (Index c = 0; c < channels; c += kLanes) {
      Vec sum = load(b.bias + c);
      for (Index j = 0; j < p.width; ++j)
        if (!ids || ids[greater(t + j + 1 - p.width, 0)] == ids[t])
          sum += load(b.taps + j * b.pitch + c) * load(rows + j * b.pitch + c);
      store(rows + c, ids && ids[t] < 0 ? Vec{} : p.silu ? sum * sigmoid(sum) : sum);
    }
  }
}

void convolve_piece(const Problem& p, const Buffers& b, const Piece& piece, Range channels) {
  const Sequence& s = piece.sequence;
  const Index width = length(channels), lag = p.width - 1;
  float* rows = b.tokens - lag * b.pitch;
  if (piece.tokens.begin == 0) load_history(p, b, s, channels);
  else load_block(rows_of(p.x, s.outer, s.start + piece.tokens.begin - lag, channels), lag, width, rows, b.pitch);

  for (Index t = piece.tokens.begin;; t += kTile) {
    const Index count = lesser(kTile, piece.tokens.end - t);
    const bool is_last = t + count == piece.tokens.end;
    load_block(rows_of(p.x, s.outer, s.start + t, channels), count, width, b.tokens, b.pitch);
    if (t == 0) save_states(p, b, s, channels);  // before `out`, which may be x, is written

    // After the last tile comes the first of the next channels.
    const Matrix next = is_last ? rows_of(p.x, s.outer, s.start + piece.tokens.begin, {channels.end, 0})
                                : rows_of(p.x, s.outer, s.start + t + kTile, channels);
    if (p.ids) filter_any(p, b, rows, {t, t + count}, width, p.ids + s.outer * p.tokens);
    else if (p.width == 4) filter<4>(b, rows, count, width, p.silu, next);
    else if (p.width == 3) filter<3>(b, rows, count, width, p.silu, next);
    else filter_any(p, b, rows, {t, t + count}, width, nullptr);
    store_block(rows_of(p.out, s.outer, s.start + t, channels), count, width, rows, b.pitch);
    if (is_last) return;
    __builtin_memmove(rows, rows + kTile * b.pitch, lag * b.pitch * sizeof(float));
  }
}

// Four bf16 taps of a channel are two words, so a 4 x kLanes transpose of words puts 2 * kLanes channels
// in load_pair's order at once. This is most of the work of a batch of one.
void stage_bf16_taps(const char* from, Index channels, float* taps, Index pitch) {
  for (Index c = 0; c < channels; c += 2 * kLanes, from += 4 * sizeof(Vec)) {
    Vec words[2][2];
    UNROLL for (int i = 0; i < 2; ++i) {
      const Vec a = read<Vec>(from + 2 * i * sizeof(Vec)), b = read<Vec>(from + (2 * i + 1) * sizeof(Vec));
      words[0][i] = shuffle<Alternate<0>>(a, b), words[1][i] = shuffle<Alternate<1>>(a, b);
    }
    UNROLL for (int i = 0; i < 2; ++i) {
      const Vec parts[] = {shuffle<Alternate<0>>(words[i][0], words[i][1]), shuffle<Alternate<1>>(words[i][0], words[i][1])};
      UNROLL for (int odd = 0; odd < 2; ++odd) {
        store(taps + 2 * i * pitch + c + odd * kLanes, (Vec)((UVec)parts[odd] << 16));
        store(taps + (2 * i + 1) * pitch + c + odd * kLanes, (Vec)((UVec)parts[odd] & 0xffff0000u));
      }
    }
  }
}

void stage_weights(const Problem& p, const Buffers& b, Range channels) {
  const Matrix taps{p.weight.data + channels.begin * p.weight.column, p.weight.row, p.weight.column, p.weight.dtype};
  const Index count = length(channels);
  const bool in_pairs = p.direct && p.x.dtype == DType::bf16;
  if (in_pairs && taps.dtype == DType::bf16 && p.width == 4 && taps.row == 2 && taps.column == 8) {
    stage_bf16_taps(taps.data, count, b.taps, b.pitch);
  } else {
    load_block(taps, p.width, count, b.taps, b.pitch);
    for (Index j = 0; in_pairs && j < p.width; ++j) reorder_pairs<Alternate>(b.taps + j * b.pitch, count);
  }
  if (p.bias.data) load_row(p.bias.dtype, p.bias.data + channels.begin * p.bias.column, p.bias.column, count, b.bias);
  else fill_zero(b.bias, count);
  if (in_pairs) reorder_pairs<Alternate>(b.bias, count);
}

void convolve_pieces_directly(const Problem& p, const Buffers& b, const Piece* pieces, Index count, Range channels) {
  fill_zero(b.tail, length(channels));
  const char* zeros = reinterpret_cast<char*>(b.tail);
  with_float_format(p.x.dtype, [&](auto format) {
    using Format = decltype(format);
    const auto kernel = p.width == 4 ? convolve_directly<Format, 4> : convolve_directly<Format, 3>;
    for (Index i = 0; i < count; ++i) kernel(p, pieces[i], channels, b.taps, b.pitch, b.bias, zeros);
  });
}

void convolve(const Problem& p, const Piece* pieces, Index count, Range all, char* scratch) {
  Arena arena{scratch};
  const Buffers b(arena, p);
  for (Index first = all.begin; first < all.end; first += p.block) {
    const Range channels{first, lesser(first + p.block, all.end)};
    stage_weights(p, b, channels);
    if (p.direct) convolve_pieces_directly(p, b, pieces, count, channels);
    else for (Index i = 0; i < count; ++i) convolve_piece(p, b, pieces[i], channels);
  }
}

size_t scratch_bytes(const Problem& p) {
  Arena arena{nullptr};
  Buffers(arena, p);
  return arena.used;
}

}  // namespace

extern const conv1d::Kernels conv1d_kernels = {scratch_bytes, convolve};

}  // namespace offroad::OFFROAD_ISA
