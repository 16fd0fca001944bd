// The loops of one instruction set: those that follow indices, and the walk over rows.
#include "steps/reductions.h"

namespace offroad::OFFROAD_ISA::loops {
namespace {

// `locate` adds the place's distance to operand 1.
bool follow_indices(const Loop& loop, const Row* rows, Range columns) {
  const Index run = rows[2].step == 0 && loop.kind != Kind::locate ? length(columns) : 1;
  for (Index i = columns.begin; i < columns.end; i += run) {
    Index index = integer_at(rows[2], i);
    if (index < 0 && loop.wraps) index += loop.depth;
    if (index < 0 || index >= loop.depth) return false;
    const auto moved = [&](Row row) { return row.data += index * loop.step, row; };
    if (loop.kind == Kind::locate) write(rows[0].at(i), integer_at(rows[1], i) + index * loop.step);
    else if (loop.kind == Kind::gather) copy_items(rows[0], moved(rows[1]), {i, i + run});
    else copy_items(moved(rows[0]), rows[1], {i, i + run});
  }
  return true;
}

bool run_row(const Loop& loop, const Row* rows, Range columns) {
  switch (loop.kind) {
    case Kind::gather: case Kind::scatter: case Kind::locate: return follow_indices(loop, rows, columns);
    case Kind::argsort: case Kind::stable_argsort:
    case Kind::topk: case Kind::unsorted_topk: rank(loop, rows[0].data, rows[1].data); break;
    case Kind::sum_rows: sum_rows(loop, rows, columns); break;
    case Kind::sum: sum(loop, rows, columns.end); break;
    case Kind::softmax: softmax(rows, columns.end); break;
    case Kind::cumsum: cumsum(rows, columns.end); break;
    case Kind::histc: histc(loop, rows, columns.end); break;
    default: (loop.in_floats ? pointwise<float> : pointwise<Index>)(loop, rows, columns);
  }
  return true;
}

bool run(const Loop& loop, Range some, Range columns) {
  Index i = 0, j = 0, k = 0;
  if (some.begin) k = some.begin % loop.shape[2], j = some.begin / loop.shape[2] % loop.shape[1], i = some.begin / loop.shape[2] / loop.shape[1];
  for (Index row = some.begin; row < some.end; ++row) {
    Row rows[kMostOperands];
    for (int n = 0; n < loop.count; ++n) {
      const Strided& x = loop.operands[n];
      rows[n] = {x.data + i * x.stride[0] + j * x.stride[1] + k * x.stride[2], x.stride[3], x.dtype};
    }
    if (!run_row(loop, rows, columns)) return false;
    if (++k == loop.shape[2] && (k = 0, ++j == loop.shape[1])) j = 0, ++i;
  }
  return true;
}

}  // namespace
}  // namespace offroad::OFFROAD_ISA::loops

namespace offroad::OFFROAD_ISA {
extern const steps::Kernels steps_kernels = {loops::run};
}
