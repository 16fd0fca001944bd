// Checks and runs a linear layer. The rules are those of offroad/ops/linear/call.py, which words the errors.
#include <algorithm>
#include <cstring>
#include <utility>
#include <vector>

#include "isa.h"
#include "linear/problem.h"
#include "team.h"
#include "tensor.h"
#include "threads.h"

namespace offroad::linear {
namespace {

bool has_adjacent_items(const Tensor& x) { return x.shape[0] == 0 || x.shape[1] < 2 || x.stride[1] == size_of(x.dtype); }

// Rows are staged some at a time, so that the staged copy stays small and in cache.
constexpr Index kMostStagedItems = 1 << 21, kLeastPanelRows = 12;
// Up to this many, each thread stages x for itself sooner than it would get the lines from another's cache.
constexpr Index kMostRowsStagedByEach = 2;

void note_first_task(const Problem& p, Range outputs) {
  const auto rows_of = [&](const Matrix& x) { return Extent{x.data + outputs.begin * x.row, length(outputs) * x.row}; };
  if (!p.by_columns) note_reading(rows_of(p.multipliers), rows_of(p.weight));
}

void run_rows(Problem& p, const Kernel& kernel, int allowed) {
  const int threads = threads_for(double(p.rows + 3) * p.outputs * p.depth, allowed);
  const size_t staged = round_up(kernel.staged_bytes(p), 64), each = round_up(kernel.scratch_bytes(p), 64);
  const Scratch scratch(staged + threads * each);
  p.staged = scratch.data();
  parallel_for(ceil_div(p.rows, kernel.staged_rows), threads_for(16.0 * p.rows * p.depth, allowed),
               [&](Index group, int) { kernel.stage(p, group); });

  // Tasks shrink, so that long streams come first and threads still finish together.
  constexpr int kMostParts = 1024;
  const Index blocks = ceil_div(p.rows, kernel.task_rows);
  Index edges[kMostParts + 1] = {0}, parts = 0;
  for (; edges[parts] < p.outputs; ++parts) {
    const Index left = p.outputs - edges[parts], least = ceil_div(p.outputs, lesser(32 * threads, kMostParts));
    const Index size = threads == 1 || blocks >= 8 * threads ? left : greater(left / (2 * threads), least);
    edges[parts + 1] = edges[parts] + lesser(round_up(size, kernel.output_step), left);
  }
  parallel_for(parts * blocks, threads, [&](Index task, int thread) {
    const Index part = task / blocks, first = task % blocks * kernel.task_rows;
    if (task == thread) note_first_task(p, {edges[part], edges[part + 1]});
    kernel.multiply(p, {first, lesser(first + kernel.task_rows, p.rows)}, {edges[part], edges[part + 1]},
                    p.staged + staged + thread * each);
  });
}

const Kernel& kernel_for(const Problem& p, bool steady) {
  const Kernels& kernels = active_kernels().linear;
  return p.by_columns ? kernels.columns : steady || p.rows < kLeastPanelRows ? kernels.dots : kernels.panels;
}

Problem some_rows(Problem p, Index first, Index count) {
  p.rows = count;
  for (Matrix* rows : {&p.x, &p.gate, &p.out})
    if (rows->data) rows->data += first * rows->row;
  return p;
}

void run(const Problem& whole, bool steady, int allowed) {
  const Kernel& kernel = kernel_for(whole, steady);
  const Index most = greater(kMostStagedItems / padded_depth(whole) / 256, 1) * 256;
  for (Index first = 0; first < whole.rows; first += most) {
    Problem p = some_rows(whole, first, lesser(most, whole.rows - first));
    run_rows(p, kernel, allowed);
  }
}

// Entry `i` of a batch.
Tensor one_of(Tensor batch, Index i) {
  if (!batch) return batch;
  batch.data += i * batch.stride[0], --batch.rank;
  for (int axis = 0; axis < batch.rank; ++axis) batch.shape[axis] = batch.shape[axis + 1], batch.stride[axis] = batch.stride[axis + 1];
  return batch;
}

// Each thread takes whole products, unless there are too few of them, or too much to stage.
void run_batch(const Problem& first, const Tensor& x, const Tensor& weight, const Tensor& out, int allowed) {
  const auto nth = [&](Index i) {
    Problem p = first;
    p.x = one_of(x, i).matrix(), p.weight = one_of(weight, i).matrix(), p.out = one_of(out, i).matrix();
    return p;
  };
  const Index count = x.shape[0];
  const int threads = threads_for(double(first.rows + 3) * first.outputs * first.depth * count, allowed);
  if ((count < 4 * threads && count % threads != 0) || first.rows * first.depth * threads > kMostStagedItems) {
    for (Index i = 0; i < count; ++i) run(nth(i), false, allowed);
    return;
  }
  const Kernel& kernel = kernel_for(first, false);
  const size_t staged = round_up(kernel.staged_bytes(first), 64), each = staged + round_up(kernel.scratch_bytes(first), 64);
  const Scratch scratch(threads * each);
  parallel_for(count, threads, [&](Index i, int thread) {
    Problem p = nth(i);
    p.staged = scratch.data() + thread * each;
    for (Index group = 0; group < ceil_div(p.rows, kernel.staged_rows); ++group) kernel.stage(p, group);
    for (Index row = 0; row < p.rows; row += kernel.task_rows)
      kernel.multiply(p, {row, lesser(row + kernel.task_rows, p.rows)}, {0, p.outputs}, p.staged + staged);
  });
}

// Several products in one parallel region. A thread stages x for itself, and again whenever its product changes.
void run_together(const Problem* products, Index count, bool steady, int allowed) {
  const auto cost = [](const Problem& p) { return (p.rows + 3) * p.depth; };  // of an output
  Index left = 0;
  size_t staged = 0, each = 0;
  for (const Problem* p = products; p < products + count; ++p) {
    const Kernel& kernel = kernel_for(*p, steady);
    left += cost(*p) * p->outputs;
    staged = std::max(staged, kernel.staged_bytes(*p)), each = std::max(each, kernel.scratch_bytes(*p));
  }
  staged = round_up(staged, 64), each = 64 + staged + round_up(each, 64);
  const int threads = threads_for(double(left), allowed);

  struct Task {
    const Problem* product;
    Range outputs;
  };
  std::vector<Task> tasks;
  // A task starts on cold streams, so small products are cut into few.
  const Index share = ceil_div(left, threads), least = greater(ceil_div(left, 16 * threads), lesser(400'000, share));
  for (const Problem* p = products; p < products + count; ++p) {
    for (Index first = 0, size; first < p->outputs; first += size, left -= size * cost(*p)) {
      // Of a weight that lies by columns, a task reads a piece of each row, and short pieces stream slowly.
      const Index wanted = p->by_columns ? share : greater(3 * left / (4 * threads), least);
      size = threads == 1 ? p->outputs : ceil_div(wanted, cost(*p));
      size = lesser(round_up(size, kernel_for(*p, steady).output_step), p->outputs - first);
      tasks.push_back({p, {first, first + size}});
    }
  }

  const Scratch scratch(threads * each);
  const auto last_staged = [&](int thread) -> const Problem*& { return *reinterpret_cast<const Problem**>(scratch.data() + thread * each); };
  for (int thread = 0; thread < threads; ++thread) last_staged(thread) = nullptr;
  parallel_for(tasks.size(), threads, [&](Index i, int thread) {
    Problem p = *tasks[i].product;
    const Kernel& kernel = kernel_for(p, steady);
    p.staged = scratch.data() + thread * each + 64;
    if (i == thread) note_first_task(p, tasks[i].outputs);
    if (std::exchange(last_staged(thread), tasks[i].product) != tasks[i].product)
      for (Index group = 0; group < ceil_div(p.rows, kernel.staged_rows); ++group) kernel.stage(p, group);
    for (Index row = 0; row < p.rows; row += kernel.task_rows)
      kernel.multiply(p, {row, lesser(row + kernel.task_rows, p.rows)}, tasks[i].outputs, p.staged + staged);
  });
}

struct Experts {
  const Tensor &offsets, &weight, &scales, &multipliers, &bias;
};

void run_experts(const Problem& whole, const Experts& experts, bool steady, int allowed) {
  std::vector<Problem> products;
  Index first = 0;
  for (Index e = 0; e < experts.offsets.shape[0]; ++e) {
    const Index end = clamp(experts.offsets.integer(e), first, whole.rows);
    if (end == first) continue;
    Problem p = some_rows(whole, first, end - first);
    p.weight = one_of(experts.weight, e).matrix(), p.scales = one_of(experts.scales, e).matrix();
    p.multipliers = one_of(experts.multipliers, e).matrix(), p.bias = one_of(experts.bias, e).matrix();
    if (p.rows * p.depth > kMostStagedItems / 2) run(p, steady, allowed);
    else products.push_back(p);
    first = end;
  }
  if (!products.empty()) run_together(products.data(), products.size(), steady, allowed);
  std::memset(whole.out.data + first * whole.out.row, 0, (whole.rows - first) * whole.outputs * size_of(whole.out.dtype));
}

// The fields of offroad.ops.linear.call.Call, in order. Beyond the op, x and a float weight may both be batches of matrices.
struct Call {
  Fields in;
  Tensor xs = in.tensor(), weights = in.weights(), scales = in.tensor(), multipliers = in.tensor();
  Tensor biases = in.tensor(), gate = in.tensor();
  DType dtype = in.skip_none() ? xs.dtype : in.dtype();
  bool steady = in.flag();
  Tensor offsets = in.tensor();
  bool is_batch = xs.rank == 3 && weights.rank == 3 && xs.shape[0] == weights.shape[0] && !scales && !gate && !offsets;
};

// The first product of a call, checked, and with no result yet.
Problem describe(const Call& c) {
  const Tensor &offsets = c.offsets, &gate = c.gate;
  require(!offsets || (offsets.rank == 1 && offsets.dtype == DType::i32));
  const auto of_an_expert = [&](const Tensor& part) {
    if (!offsets || !part) return part;
    require(part.rank > 1 && part.shape[0] == offsets.shape[0]);
    return one_of(part, 0);
  };
  const Tensor x = c.is_batch ? one_of(c.xs, 0) : c.xs, weight = c.is_batch ? one_of(c.weights, 0) : of_an_expert(c.weights);
  const Tensor scales = of_an_expert(c.scales), multipliers = of_an_expert(c.multipliers), bias = of_an_expert(c.biases);
  require(x.is_float() && x.rank == 2 && x.shape[1] > 0 && weight.rank == 2 && is_float(c.dtype));
  Problem p{};
  p.has_pair_products = has_bf16_products(), p.has_byte_products = has_byte_products();
  p.opens_pages = is_intel(), p.streams_through_l2 = streams_through_l2();
  p.rows = x.shape[0], p.depth = x.shape[1], p.outputs = weight.shape[0];
  const Index groups = ceil_div(p.depth, kBundle) * kGroups;
  const bool is_int4 = multipliers && multipliers.dtype == DType::i16;
  const bool is_int6 = multipliers && !is_int4 && p.depth % kBlock == 0 && weight.shape[1] == p.depth / 4 * 3;
  if (is_int4) {
    require(weight.is(DType::i8, {p.outputs, groups * kGroup / 2}) && multipliers.is(DType::i16, {p.outputs, groups}));
  } else {
    require(scales ? weight.is(DType::i8, {p.outputs, is_int6 ? weight.shape[1] : p.depth}) : weight.is_floats({p.outputs, p.depth}));
    require(!multipliers || (scales && multipliers.is(DType::i32, {p.outputs, ceil_div(p.depth, kBlock)})));
  }
  require(!multipliers || has_adjacent_items(multipliers));
  p.by_columns = !has_adjacent_items(weight);
  require(!p.by_columns || (weight.is_float() && (p.outputs == 1 || weight.stride[0] == size_of(weight.dtype))));
  require(bias.absent_or_floats({p.outputs}) && gate.absent_or_floats({p.rows, p.depth}));
  require(weight.dtype != DType::i8 || scales.is(DType::f32, {p.outputs}));
  for (Index e = 0; offsets && e < offsets.shape[0]; ++e)
    require((e ? offsets.integer(e - 1) : 0) <= offsets.integer(e) && offsets.integer(e) <= p.rows);
  p.format = is_int4 ? Weights::int4 : is_int6 ? Weights::int6 : multipliers ? Weights::grouped_int8 : scales ? Weights::int8
             : weight.dtype == DType::bf16 ? Weights::bf16 : weight.dtype == DType::f16 ? Weights::f16 : Weights::f32;
  p.x = x.matrix(), p.gate = gate.matrix(), p.weight = weight.matrix(), p.multipliers = multipliers.matrix();
  p.scales = scales.matrix(), p.bias = bias.matrix();
  return p;
}

}  // namespace

nb::object call(Fields in, int threads) {
  const Call c{in};
  Problem p = describe(c);
  nb::object out;
  const Tensor result = c.is_batch ? allocate(out, c.xs, c.dtype, {c.xs.shape[0], p.rows, p.outputs})
                                   : allocate(out, c.xs, c.dtype, {p.rows, p.outputs});
  p.out = result.matrix();
  if (p.rows > 0 && p.outputs > 0) {
    nb::gil_scoped_release unlocked;
    if (c.is_batch) run_batch(p, c.xs, c.weights, result, threads);
    else if (c.offsets) run_experts(p, {c.offsets, c.weights, c.scales, c.multipliers, c.biases}, c.steady, threads);
    else if (p.rows <= kMostRowsStagedByEach) run_together(&p, 1, c.steady, threads);
    else run(p, c.steady, threads);
  }
  return nb::make_tuple(out);
}

// Each field is a whole call, of a few rows. Small layers keep the threads busier side by side than in turn.
nb::object together(Fields in, int threads) {
  std::vector<Problem> products;
  nb::list results;
  while (!in.is_read()) {
    const Call c{in.nested()};
    Problem p = describe(c);
    require(!c.is_batch && !c.offsets && p.rows > 0 && p.rows < kLeastPanelRows && p.outputs > 0);
    nb::object out;
    p.out = allocate(out, c.xs, c.dtype, {p.rows, p.outputs}).matrix();
    products.push_back(p), results.append(out);
  }
  {
    nb::gil_scoped_release unlocked;
    run_together(products.data(), products.size(), false, threads);
  }
  return nb::tuple(results);
}

}  // namespace offroad::linear
