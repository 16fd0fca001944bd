// Checks and runs conv(x + gain * sin(alpha * x)^2) + residual. offroad/ops/snake_conv/call.py words the errors.
#include <algorithm>

#include "isa.h"
#include "snake_conv/problem.h"
#include "tensor.h"
#include "threads.h"

namespace offroad::snake_conv {
namespace {

const float* floats(const Tensor& x, Shape shape, bool optional = false) {
  require(x ? x.is(DType::f32, shape) : optional);
  Index stride = sizeof(float);
  for (int i = x.rank - 1; i >= 0; stride *= x.shape[i--]) require(x.shape[i] == 1 || x.stride[i] == stride);
  return reinterpret_cast<const float*>(x.data);
}

}  // namespace

nb::object call(Fields in, int allowed) {
  const Tensor x = in.tensor(), alpha = in.tensor(), gain = in.tensor(), weight = in.tensor(), bias = in.tensor(),
               residual = in.tensor();
  require(x.rank == 3 && weight.rank == 3);
  const Index rows = x.shape[0], samples = x.shape[1], channels = x.shape[2];
  Problem p{};
  p.samples = samples, p.channels = channels, p.taps = weight.shape[2], p.groups = ceil_div(p.taps, kTile);
  p.dilation = in.integer(), p.left = in.integer();
  require(rows > 0 && samples > 0 && channels > 0 && channels % kChannelStep == 0 && p.taps > 0);
  require(p.dilation > 0 && p.dilation <= 1 << 20 && p.left >= 0 && p.left <= p.dilation * (p.taps - 1));
  p.x = floats(x, {rows, samples, channels}), p.residual = floats(residual, {rows, samples, channels}, true);
  p.alpha = floats(alpha, {channels}), p.gain = floats(gain, {channels});
  p.weight = floats(weight, {channels, channels, p.taps}), p.bias = floats(bias, {channels}, true);

  nb::object out;
  p.out = reinterpret_cast<float*>(allocate(out, x, DType::f32, {rows, samples, channels}).data);
  {
    nb::gil_scoped_release unlocked;
    const int threads = threads_for(double(rows) * samples * channels * channels * p.taps, allowed);
    const Kernels& kernels = active_kernels().snake_conv;
    const size_t bytes = kernels.scratch_bytes(p);
    const Scratch scratch(bytes * threads + sizeof(float) * kPoints * p.groups * channels * channels);
    p.packed = reinterpret_cast<float*>(scratch.data() + bytes * threads);
    parallel_for(channels / kChannelStep, threads, [&](Index task, int thread) {
      kernels.pack(p, {task * kChannelStep, (task + 1) * kChannelStep}, scratch.data() + thread * bytes);
    });

    // Even pieces, in a number that the threads can share evenly.
    const Index phases = std::min(p.dilation, samples), tiles = ceil_div(ceil_div(samples, p.dilation), kTile);
    const Index wanted = round_up(ceil_div(tiles, kMostTiles), phases == 1 ? threads : 1);
    const Index per_task = round_up(ceil_div(tiles, wanted), kTileStep), pieces = ceil_div(tiles, per_task);
    parallel_for(rows * pieces * phases, threads, [&](Index task, int thread) {
      const Index first = task / phases % pieces * per_task;
      const Task work{task / phases / pieces, task % phases, {first, std::min(first + per_task, tiles)}};
      kernels.convolve(p, work, scratch.data() + thread * bytes);
    });
  }
  return nb::make_tuple(out);
}

}  // namespace offroad::snake_conv
