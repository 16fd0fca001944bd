// Checks and runs a linear layer. The rules are those of offroad/ops/linear/call.py, which words the errors.
#include <algorithm>

#include "isa.h"
#include "linear/problem.h"
#include "tensor.h"
#include "threads.h"

namespace offroad::linear {
namespace {

bool has_adjacent_items(const Tensor& x) { return x.shape[0] == 0 || x.shape[1] < 2 || x.stride[1] == size_of(x.dtype); }

void run(Problem& p, int allowed) {
  const Kernels& kernels = active_kernels().linear;
  const Scratch scratch(kernels.staged_bytes(p));
  p.staged = scratch.data();
  parallel_for(p.rows, threads_for(16.0 * p.rows * p.depth, allowed), [&](Index row, int) { kernels.stage(p, row); });

  // Tasks shrink, so that long streams come first and threads still finish together.
  const int threads = threads_for(double(p.rows + 3) * p.outputs * p.depth, allowed);
  constexpr int kMostTasks = 1024;
  Index edges[kMostTasks + 1] = {0}, tasks = 0;
  for (; edges[tasks] < p.outputs; ++tasks) {
    const Index left = p.outputs - edges[tasks], least = ceil_div(p.outputs, lesser(32 * threads, kMostTasks));
    const Index size = threads == 1 ? left : greater(left / (2 * threads), least);
    edges[tasks + 1] = edges[tasks] + lesser(round_up(size, kernels.output_step), left);
  }
  parallel_for(tasks, threads, [&](Index task, int) { kernels.multiply(p, {edges[task], edges[task + 1]}); });
}

}  // namespace

nb::object call(Fields in, int threads) {
  const Tensor x = in.tensor(), weight = in.tensor(), scales = in.tensor(), multipliers = in.tensor(), bias = in.tensor();
  const Tensor gate = in.tensor();
  const DType dtype = in.skip_none() ? x.dtype : in.dtype();
  require(x.is_float() && x.rank == 2 && x.shape[1] > 0 && weight.rank == 2 && is_float(dtype));
  Problem p{};
  p.rows = x.shape[0], p.depth = x.shape[1], p.outputs = weight.shape[0];
  const Index blocks = ceil_div(p.depth, kBlock);
  if (multipliers) {
    require(weight.is(DType::i8, {p.outputs, blocks * kGroup}) && multipliers.is(DType::i16, {p.outputs, 2 * blocks}));
    require(has_adjacent_items(multipliers));
  } else {
    require(scales ? weight.is(DType::i8, {p.outputs, p.depth}) : weight.is_floats({p.outputs, p.depth}));
  }
  require(has_adjacent_items(weight) && bias.absent_or_floats({p.outputs}) && gate.absent_or_floats({p.rows, p.depth}));
  require(weight.dtype != DType::i8 || scales.is(DType::f32, {p.outputs}));
  p.format = multipliers ? Weights::int4 : scales ? Weights::int8
             : weight.dtype == DType::bf16 ? Weights::bf16 : weight.dtype == DType::f16 ? Weights::f16 : Weights::f32;

  nb::object out;
  p.x = x.matrix(), p.gate = gate.matrix(), p.weight = weight.matrix(), p.multipliers = multipliers.matrix();
  p.scales = scales.matrix(), p.bias = bias.matrix(), p.out = allocate(out, x, dtype, {p.rows, p.outputs}).matrix();
  if (p.rows > 0 && p.outputs > 0) {
    nb::gil_scoped_release unlocked;
    run(p, threads);
  }
  return nb::make_tuple(out);
}

}  // namespace offroad::linear
