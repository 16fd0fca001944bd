// Checks and runs a norm. The rules are those of offroad/ops/norm/call.py, which words the errors.
#include <algorithm>
#include <cmath>

#include "isa.h"
#include "norm/problem.h"
#include "tensor.h"
#include "threads.h"

namespace offroad::norm {
namespace {

static_assert(kMostAxes + 1 == Tensor::kMaxRank);

Rows rows_of(const Tensor& x) {
  if (!x) return {};
  Rows rows{x.data, {}, x.stride[x.rank - 1], x.dtype};
  std::copy_n(x.stride, x.rank - 1, rows.stride);
  return rows;
}

}  // namespace

nb::object call(Fields in, int allowed) {
  const Tensor x = in.tensor(), weight = in.tensor(), bias = in.tensor(), gate = in.tensor(), residual = in.tensor();
  require(x.is_float() && x.rank > 0 && x.size(-1) > 0);
  const Index dim = x.size(-1);
  Problem p{};
  p.group_size = in.skip_none() ? dim : in.integer();
  const double eps = in.real();
  const DType out_dtype = in.skip_none() ? x.dtype : in.dtype();
  const bool return_sum = !in.skip_none();
  const DType sum_dtype = return_sum ? in.dtype() : x.dtype;
  p.centered = in.flag(), p.l2 = in.flag(), p.gate_first = in.flag(), p.sigmoid_gate = in.flag();

  require(p.group_size > 0 && dim % p.group_size == 0 && std::isfinite(eps) && eps >= 0);
  require(weight.absent_or_floats({dim}) && bias.absent_or_floats({dim}) && is_float(out_dtype) && is_float(sum_dtype));
  for (const Tensor* like : {&gate, &residual})
    require(!*like || (like->is_float() && std::equal(x.shape, x.shape + x.rank, like->shape, like->shape + like->rank)));

  p.x = rows_of(x), p.gate = rows_of(gate), p.residual = rows_of(residual);
  p.weight = weight.matrix(), p.bias = bias.matrix();
  p.axes = x.rank - 1, p.groups = dim / p.group_size, p.eps = float(eps);
  Index rows = 1;
  for (int i = 0; i < p.axes; ++i) rows *= p.shape[i] = x.shape[i];
  nb::object out, sum = nb::none();
  p.out = rows_of(allocate(out, x, out_dtype, x.shape, x.rank));
  if (return_sum) p.sum = rows_of(allocate(sum, x, sum_dtype, x.shape, x.rank));
  if (rows > 0) {
    nb::gil_scoped_release unlocked;
    const int threads = threads_for(16.0 * rows * dim, allowed);
    const Index per_task = threads == 1 ? rows : ceil_div(rows, 4 * threads);
    const Kernels& kernels = active_kernels().norm;
    const size_t bytes = kernels.scratch_bytes(p);
    const Scratch scratch(bytes * threads);
    parallel_for(ceil_div(rows, per_task), threads, [&](Index task, int thread) {
      kernels.normalize(p, {task * per_task, lesser((task + 1) * per_task, rows)}, scratch.data() + thread * bytes);
    });
  }
  return nb::make_tuple(out, sum);
}

}  // namespace offroad::norm
