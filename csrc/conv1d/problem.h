// A validated causal convolution, and the pieces that it is cut into.
#pragma once

#include "types.h"

namespace offroad::conv1d {

// The direct kernel takes this many tokens at a time, in whole groups of channels.
constexpr Index kPassTokens = 8, kChannelGroup = 64;

// Every way of keeping state is the same to the kernel: it reads a history from one run of columns, and
// writes the end of (history, tokens) to another. Runs wrap around the state.
struct Sequence {
  Index number, outer, start, length;
  Index slot;  // -1 if there is no state
  bool has_history;
  Index read_column, write_column, write_count;
};

// In these operands an item is a channel, and `head` is unused. A state's tokens are its columns.
struct Problem {
  Operand x, out, state, final;
  Matrix weight, bias;  // rows are taps
  const Index* ids;     // (outer, tokens), or null
  Index dim, width, tokens, history, state_columns;
  Index block;  // channels staged at a time
  bool silu, direct;
};

// Some tokens of a sequence. The piece that starts it also moves its state, and no other reads that.
struct Piece {
  Sequence sequence;
  Range tokens;
};

struct Kernels {
  size_t (*scratch_bytes)(const Problem&);
  void (*convolve)(const Problem&, const Piece* pieces, Index count, Range channels, char* scratch);
};

}  // namespace offroad::conv1d
