// A validated Snake activation and dilated conv, on contiguous float32 (batch, samples, channels).
#pragma once

#include "types.h"

namespace offroad::snake_conv {

constexpr Index kChannelStep = 32;  // two vectors of any instruction set

// Toom-Cook F(4, 4): four taps give four samples in seven products, not sixteen.
constexpr int kTile = 4, kPoints = 7;

// A task takes at most this many tiles, so that they stay in the L2 cache.
constexpr Index kMostTiles = 60, kTileStep = 6;

struct Problem {
  const float *x, *alpha, *gain;
  const float *weight, *bias, *residual;  // (out, in, taps); the last two may be null
  float* out;
  float* packed;  // the transformed weight: kPoints * groups * channels * channels
  Index samples, channels, taps, groups, dilation, left;
};

// Samples phase, phase + dilation, ... of one row, cut into tiles: among them the conv is not dilated.
struct Task {
  Index row, phase;
  Range tiles;
};

struct Kernels {
  size_t (*scratch_bytes)(const Problem&);
  void (*pack)(const Problem&, Range outputs, char* scratch);
  void (*convolve)(const Problem&, const Task&, char* scratch);
};

}  // namespace offroad::snake_conv
