// Snake and a Toom-Cook conv. Taps go in groups of one tile, so all groups share the transformed input.
#include "simd.h"
#include "snake_conv/problem.h"

namespace offroad::OFFROAD_ISA {
namespace {

using namespace snake_conv;

constexpr int kRows = kTileStep, kMostVectors = kRegisters == 32 ? 4 : 2;
constexpr int kInfinite = kPoints - 1;  // the last point
static_assert(kChannelStep % (2 * kLanes) == 0 && kMostTiles % kRows == 0);

// Outputs go in panels of the most vectors that divide the channels.
template <class Use>
void with_vectors(const Problem& p, Use use) {
  if constexpr (kMostVectors == 4) {
    if (p.channels % (4 * kLanes) == 0) return use(std::integral_constant<int, 4>{});
    if (p.channels % (3 * kLanes) == 0) return use(std::integral_constant<int, 3>{});
  }
  use(std::integral_constant<int, 2>{});
}

struct Transforms {
  float input[kPoints][kPoints] = {}, weight[kPoints][kTile] = {}, output[kTile][kPoints] = {};

  // Row j of `input` is the polynomial whose roots are the other finite points.
  constexpr Transforms() {
    constexpr double points[kInfinite] = {0, 1, -1, 0.5, -0.5, 2};
    for (int j = 0; j < kPoints; ++j) {
      double terms[kPoints] = {1}, at_point = 1, power = 1;
      for (int other = 0; other < kInfinite; ++other) {
        if (other == j) continue;
        for (int i = kInfinite; i >= 0; --i) terms[i] = (i ? terms[i - 1] : 0) - points[other] * terms[i];
        if (j != kInfinite) at_point *= points[j] - points[other];
      }
      for (int i = 0; i < kPoints; ++i) input[j][i] = float(terms[i]);
      for (int i = 0; i < kTile && j != kInfinite; power *= points[j], ++i)
        weight[j][i] = float(power / at_point), output[i][j] = float(power);
    }
    weight[kInfinite][kTile - 1] = output[kTile - 1][kInfinite] = 1;
  }
};
constexpr Transforms kTransforms;

template <int N>
INLINE Vec mix(const float (&factors)[N], const Vec (&x)[N]) {
  Vec sum{};
  UNROLL for (int i = 0; i < N; ++i)
    if (factors[i] != 0) sum += factors[i] * x[i];
  return sum;
}

// Its period is pi, which is taken away in three exact pieces.
INLINE Vec sine_squared(Vec x) {
  constexpr float kRound = 12582912.0f;
  const Vec turns = (x * 0.318309886f + kRound) - kRound;
  const Vec r = ((x - turns * 3.140625f) - turns * 9.67502593994e-4f) - turns * 1.50995799098e-7f, square = r * r;
  Vec series = splat(1.0f / 6227020800);
  constexpr float kSeries[] = {-1.0f / 39916800, 1.0f / 362880, -1.0f / 5040, 1.0f / 120, -1.0f / 6};
  UNROLL for (int term = 0; term < 5; ++term) series = series * square + kSeries[term];
  const Vec sine = r + r * square * series;
  return select(square < 3.0f, sine * sine, splat(1.0f));  // beyond that, x is too large to have a phase
}

struct Buffers {
  Index input_pitch, product_pitch;  // from one point to the next; odd in cache lines, to spread over the sets
  float *activated, *inputs, *products, *taps;

  Buffers(Arena& arena, const Problem& p)
      : input_pitch((kMostTiles + p.groups) * p.channels + 16),
        product_pitch(kMostTiles * kMostVectors * kLanes + 16),
        activated(arena.take((kMostTiles + p.groups) * kTile * p.channels)),
        inputs(arena.take(kPoints * input_pitch)),
        products(arena.take(kPoints * product_pitch)),
        taps(arena.take(p.taps * kLanes * kMostVectors * kLanes)) {}
};

// The (group, input channel, kPanel outputs) matrix of one point.
template <int kVectors, int kPanel = kVectors * kLanes>
float* panel_of(const Problem& p, Index output, int point) {
  return p.packed + (output * kPoints + point * kPanel) * p.groups * p.channels;
}

template <int kVectors, int kPanel = kVectors * kLanes>
void pack_panel(const Problem& p, Index output, char* scratch) {
  Arena arena{scratch};
  const Buffers b(arena, p);
  const Index pitch = p.channels * p.taps;
  for (Index first = 0; first < p.channels; first += kLanes) {
    for (int o = 0; o < kPanel; o += kLanes)
      for (Index i = 0; i < p.taps * kLanes; i += kLanes)
        transpose(p.weight + (output + o) * pitch + first * p.taps + i, pitch, b.taps + i * kPanel + o, kPanel);
    for (Index group = 0; group < p.groups; ++group)
      for (Index c = 0; c < kLanes; ++c)
        for (int o = 0; o < kPanel; o += kLanes) {
          Vec taps[kTile];
          UNROLL for (int i = 0; i < kTile; ++i) {
            const Index tap = group * kTile + i;
            taps[i] = tap < p.taps ? load(b.taps + (c * p.taps + tap) * kPanel + o) : Vec{};
          }
          const Index place = (group * p.channels + first + c) * kPanel + o;
          UNROLL for (int j = 0; j < kPoints; ++j) store(panel_of<kVectors>(p, output, j) + place, mix(kTransforms.weight[j], taps));
        }
  }
}

void transform_input(const Problem& p, const Task& task, const Buffers& b, Index tiles) {
  const Index channels = p.channels;
  for (Index i = 0; i < (tiles + 1) * kTile - 1; ++i) {
    const Index sample = task.phase + (task.tiles.begin * kTile + i) * p.dilation - p.left;
    float* to = b.activated + i * channels;
    if (sample < 0 || sample >= p.samples) {
      __builtin_memset(to, 0, channels * sizeof(float));
      continue;
    }
    const float *from = p.x + (task.row * p.samples + sample) * channels, *alpha = p.alpha, *gain = p.gain;
    for (Index c = 0; c < channels; c += kLanes) {
      const Vec x = load(from + c);
      store(to + c, x + load(gain + c) * sine_squared(x * load(alpha + c)));
    }
  }
  for (Index tile = 0; tile < tiles; ++tile)
    for (Index c = 0; c < channels; c += kLanes) {
      Vec x[kPoints];
      UNROLL for (int i = 0; i < kPoints; ++i) x[i] = load(b.activated + (tile * kTile + i) * channels + c);
      UNROLL for (int j = 0; j < kPoints; ++j)
        store(b.inputs + j * b.input_pitch + tile * channels + c, mix(kTransforms.input[j], x));
    }
}

// kRows rows of `a`, which overlap when there are several groups, times a panel.
template <int kVectors, int kPanel = kVectors * kLanes>
void multiply(const float* a, Index pitch, const float* panel, Index depth, float* to) {
  Vec sums[kRows][kVectors] = {};
  for (Index k = 0; k < depth; ++k) {
    Vec w[kVectors];
    UNROLL for (int v = 0; v < kVectors; ++v) w[v] = load(panel + k * kPanel + v * kLanes);
    UNROLL for (int row = 0; row < kRows; ++row) {
      const Vec x = splat(a[row * pitch + k]);
      UNROLL for (int v = 0; v < kVectors; ++v) sums[row][v] += x * w[v];
    }
  }
  UNROLL for (int row = 0; row < kRows; ++row)
    UNROLL for (int v = 0; v < kVectors; ++v) store(to + row * kPanel + v * kLanes, sums[row][v]);
}

template <int kVectors, int kPanel = kVectors * kLanes>
void transform_output(const Problem& p, const Task& task, const Buffers& b, Index output) {
  for (Index tile = 0; tile < length(task.tiles); ++tile)
    for (int o = 0; o < kPanel; o += kLanes) {
      Vec products[kPoints];
      UNROLL for (int j = 0; j < kPoints; ++j) products[j] = load(b.products + j * b.product_pitch + tile * kPanel + o);
      const Vec bias = p.bias ? load(p.bias + output + o) : Vec{};
      UNROLL for (int i = 0; i < kTile; ++i) {
        const Index sample = task.phase + ((task.tiles.begin + tile) * kTile + i) * p.dilation;
        if (sample >= p.samples) break;
        const Index place = (task.row * p.samples + sample) * p.channels + output + o;
        const Vec y = mix(kTransforms.output[i], products) + bias;
        store(p.out + place, p.residual ? y + load(p.residual + place) : y);
      }
    }
}

template <int kVectors, int kPanel = kVectors * kLanes>
void convolve_panels(const Problem& problem, const Task& task, char* scratch) {
  const Problem p = problem;  // a copy, which stores cannot alias
  Arena arena{scratch};
  const Buffers b(arena, p);
  const Index tiles = round_up(length(task.tiles), kRows);
  transform_input(p, task, b, tiles + p.groups - 1);
  for (Index output = 0; output < p.channels; output += kPanel) {
    for (int j = 0; j < kPoints; ++j) {
      // Infinity sees only a group's fourth tap, which a short last group lacks.
      const Index depth = (j == kInfinite ? p.taps / kTile : p.groups) * p.channels;
      for (Index tile = 0; tile < tiles; tile += kRows)
        multiply<kVectors>(b.inputs + j * b.input_pitch + tile * p.channels, p.channels, panel_of<kVectors>(p, output, j), depth,
                 b.products + j * b.product_pitch + tile * kPanel);
    }
    transform_output<kVectors>(p, task, b, output);
  }
}

// Packs the panels that start among these outputs.
void pack(const Problem& p, Range outputs, char* scratch) {
  with_vectors(p, [&](auto vectors) {
    for (Index output = round_up(outputs.begin, vectors * kLanes); output < outputs.end; output += vectors * kLanes)
      pack_panel<vectors>(p, output, scratch);
  });
}

void convolve(const Problem& p, const Task& task, char* scratch) {
  with_vectors(p, [&](auto vectors) { convolve_panels<vectors>(p, task, scratch); });
}

size_t scratch_bytes(const Problem& p) {
  Arena arena{nullptr};
  Buffers(arena, p);
  return arena.used;
}

}  // namespace

extern const snake_conv::Kernels snake_conv_kernels = {scratch_bytes, pack, convolve};

}  // namespace offroad::OFFROAD_ISA
