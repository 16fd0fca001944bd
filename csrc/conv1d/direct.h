// The common case with nothing staged but the weights: tokens, states and results are rows of channels
// in one format, and the window of a pair of vectors stays in registers.
#pragma once

#include "conv1d/problem.h"
#include "formats.h"

namespace offroad::OFFROAD_ISA {

// Rows of one pass over some channels. Each input may also be kept, as a column of the new state.
template <int Width>
struct Pass {
  const char* inputs[Width - 1 + conv1d::kPassTokens];
  char *kept[Width - 1 + conv1d::kPassTokens], *outputs[conv1d::kPassTokens];
  Index tokens, ahead;  // `ahead` bytes from an input is the one to fetch meanwhile
};

// The sums of one pair of vectors, four vectors apart for each token. Taps and bias are in load_pair's order.
template <class Format, int Width, int Tokens>
INLINE void sum_pair(const Pass<Width>& pass, const float* taps, Index pitch, const float* bias, Index c, Vec* sums) {
  const Index offset = c * kSize<Format>;
  const auto take = [&](Index row, Vec (&to)[2]) {
    const char* input = pass.inputs[row] + offset;
    load_pair<Format>(input, to[0], to[1]);
    if (char* kept = pass.kept[row])
      UNROLL for (Index i = 0; i < 2 * kLanes * kSize<Format>; i += sizeof(Vec)) write(kept + offset + i, read<UVec>(input + i));
  };
  Vec window[Width][2], weights[Width][2];
  UNROLL for (int j = 1; j < Width; ++j) take(j - 1, window[j]);
  UNROLL for (int j = 0; j < Width; ++j)
    UNROLL for (int i = 0; i < 2; ++i) weights[j][i] = load(taps + j * pitch + c + i * kLanes);
  for (Index t = 0; t < (Tokens ? Tokens : pass.tokens); ++t) {
    if constexpr (Tokens != 1) prefetch(pass.inputs[Width - 1 + t] + offset + pass.ahead, 2 * kLanes * kSize<Format>);
    UNROLL for (int j = 1; j < Width; ++j) window[j - 1][0] = window[j][0], window[j - 1][1] = window[j][1];
    take(Width - 1 + t, window[Width - 1]);
    UNROLL for (int i = 0; i < 2; ++i) {
      Vec sum = load(bias + c + i * kLanes);
      UNROLL for (int j = 0; j < Width; ++j) sum += weights[j][i] * window[j][i];
      sums[4 * t + i] = sum;
    }
  }
}

// Every input is read before anything can overwrite it.
template <class Format, int Width, int Tokens>
static void run_pass(const Pass<Width> pass, const float* taps, Index pitch, const float* bias, Index channels, bool silu) {
  for (Index c = 0; c < channels; c += 4 * kLanes) {
    Vec sums[4 * (Tokens ? Tokens : conv1d::kPassTokens)];
    UNROLL for (int i = 0; i < 4; i += 2) sum_pair<Format, Width, Tokens>(pass, taps, pitch, bias, c + i * kLanes, sums + i);
    for (Index t = 0; t < (Tokens ? Tokens : pass.tokens); ++t) {
      Vec y[] = {sums[4 * t], sums[4 * t + 1], sums[4 * t + 2], sums[4 * t + 3]};
      if (silu) silu_each(y);
      UNROLL for (int i = 0; i < 4; i += 2) store_pair<Format>(pass.outputs[t] + (c + i * kLanes) * kSize<Format>, y[i], y[i + 1]);
    }
  }
}

// `zeros` is the history of a sequence that has none.
template <class Format, int Width>
static void convolve_directly(const conv1d::Problem& p, const conv1d::Piece& piece, Range channels, const float* taps,
                              Index pitch, const float* bias, const char* zeros) {
  constexpr Index kLag = Width - 1;
  const conv1d::Sequence& s = piece.sequence;
  const Index offset = channels.begin * kSize<Format>;
  const auto token = [&](const Operand& x, Index t) { return at(x, s.outer, s.start + t, 0) + offset; };
  const auto column = [&](Index i) { return at(p.state, s.slot, i, 0) + offset; };
  const bool one_pass = s.length <= conv1d::kPassTokens;

  for (Index first = piece.tokens.begin; first < piece.tokens.end; first += conv1d::kPassTokens) {
    Pass<Width> pass;
    pass.tokens = lesser(conv1d::kPassTokens, piece.tokens.end - first);
    pass.ahead = first + pass.tokens < piece.tokens.end ? pass.tokens * p.x.token
                                                        : length(channels) * kSize<Format> - (first - piece.tokens.begin) * p.x.token;
    for (Index i = 0; i < kLag + pass.tokens; ++i) {
      const Index t = first + i - kLag, kept = t - (s.length - s.write_count);
      pass.inputs[i] = t >= 0 ? token(p.x, t) : s.has_history ? column(s.read_column + i) : zeros;
      pass.kept[i] = one_pass && kept >= 0 ? column(kept) : nullptr;
      if (i >= kLag) pass.outputs[i - kLag] = token(p.out, t);
    }
    if (pass.tokens == 1) run_pass<Format, Width, 1>(pass, taps, pitch, bias, length(channels), p.silu);
    else run_pass<Format, Width, 0>(pass, taps, pitch, bias, length(channels), p.silu);
  }
  for (Index i = 0; !one_pass && piece.tokens.begin == 0 && i < s.write_count; ++i)
    __builtin_memmove(column(i), token(p.x, s.length - s.write_count + i), length(channels) * kSize<Format>);
}

}  // namespace offroad::OFFROAD_ISA
