// Causal depthwise convolution. Tokens are staged as fp32 rows of channels, behind their history.
#include "blocks.h"
#include "conv1d/problem.h"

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

void convolve(const Problem& p, const Piece* pieces, Index count, Range all, char* scratch) {
  Arena arena{scratch};
  const Buffers b(arena, p);
  for (Index first = all.begin; first < all.end; first += p.block) {
    const Range channels{first, lesser(first + p.block, all.end)};
    const Matrix taps{p.weight.data + first * p.weight.column, p.weight.row, p.weight.column, p.weight.dtype};
    load_block(taps, p.width, length(channels), b.taps, b.pitch);
    if (p.bias.data) load_row(p.bias.dtype, p.bias.data + first * p.bias.column, p.bias.column, length(channels), b.bias);
    else fill_zero(b.bias, length(channels));
    for (Index i = 0; i < count; ++i) convolve_piece(p, b, pieces[i], channels);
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
