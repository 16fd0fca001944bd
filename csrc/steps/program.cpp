// Runs a compiled step: its loops, offroad's kernels, and calls of torch's own operators, with no Python between.
#include <nanobind/stl/string.h>

#include <algorithm>
#include <atomic>
#include <cstring>
#include <vector>

#include "isa.h"
#include "natives.h"
#include "steps/bind.h"
#include "team.h"

namespace offroad::steps {
namespace {

struct Place {
  int32_t buffer;
  Index offset;
};

struct PlacedLoop {
  Loop loop;
  Place places[kMostOperands];
};

// kernel(fields), or else function(*args, **kwargs) if there is no kernel or it declines.
struct Call {
  Native kernel;
  nb::tuple fields;
  nb::object function;
  nb::tuple args;
  nb::dict kwargs;
  nb::tuple results;  // where each belongs, or None
  bool needs_threads;  // of torch's
  size_t after;       // that many loops
  Familiar familiar{};
};

bool run_loop(const Loop& loop, const Kernels& kernels, int allowed) {
  const Index rows = loop.shape[0] * loop.shape[1] * loop.shape[2], columns = loop.shape[3];
  const double items = double(rows) * columns;
  // Scattered rows may land on each other, and then the last must win.
  const int threads = items < 16384 || loop.kind == Kind::scatter ? 1 : threads_for(32 * items, allowed);
  const bool by_columns = rows < threads && !takes_whole_rows(loop.kind);
  const Index total = by_columns ? columns : rows, each = by_columns ? round_up(ceil_div(total, threads), 64) : ceil_div(total, threads);
  std::atomic<bool> is_valid{true};
  parallel_for(ceil_div(total, each), threads, [&](Index part, int) {
    const Range some{part * each, lesser(part * each + each, total)};
    if (!kernels.run(loop, by_columns ? Range{0, rows} : some, by_columns ? some : Range{0, columns})) is_valid = false;
  }, Denormals::kept);
  return is_valid;
}

// True if the two have one layout, with no gaps. Otherwise torch must copy it.
bool copy_plainly(nb::handle to, nb::handle from) try {
  Fields pair(nb::make_tuple(to, from), false);
  const Tensor a = pair.tensor(), b = pair.tensor();
  if (!a || !b || a.dtype != b.dtype || !std::equal(a.shape, a.shape + a.rank, b.shape, b.shape + b.rank)) return false;
  Index bytes = size_of(a.dtype);
  for (int i = a.rank - 1; i >= 0; bytes *= a.shape[i--])
    if (a.shape[i] > 1 && (a.stride[i] != bytes || b.stride[i] != bytes)) return false;
  std::memmove(a.data, b.data, bytes);
  return true;
} catch (const Declined&) {
  return false;
} catch (const Invalid&) {
  return false;
}

class Program {
 public:
  // `deliver(function, position, slot, result)` stores the results that are not plain copies.
  explicit Program(nb::object deliver) : deliver_(deliver) {}

  // `layout` is the four sizes and then each operand's four strides. An operand is (buffer, offset, dtype).
  void add_loop(int kind, bool in_floats, bool wraps, float divisor, Index depth, Index step, nb::tuple layout, nb::list operands) {
    PlacedLoop placed{{Kind(kind), in_floats, wraps, int(operands.size()), divisor, depth, step, {}, {}}, {}};
    Loop& loop = placed.loop;
    if (loop.count > kMostOperands || layout.size() != size_t(kAxes * (1 + loop.count))) throw nb::value_error("not a loop");
    Fields sizes(layout, false);
    for (Index& size : loop.shape) size = sizes.integer();
    for (int n = 0; n < loop.count; ++n) {
      Fields operand(nb::cast<nb::tuple>(operands[n]), false);
      placed.places[n] = {int32_t(operand.integer()), operand.integer()};
      loop.operands[n].dtype = operand.dtype();
      for (Index& stride : loop.operands[n].stride) stride = sizes.integer();
    }
    loops_.push_back(placed);
  }

  void add_call(const std::string& kernel, nb::tuple fields, nb::object function, nb::tuple args, nb::dict kwargs, nb::tuple results,
                bool needs_threads) {
    calls_.push_back({find_native(kernel), fields, function, args, kwargs, results, needs_threads, loops_.size()});
  }

  // The first buffer is the arena, and the first `written` may be written.
  void run(nb::tuple buffers, size_t written, int threads) {
    std::vector<char*> bases(buffers.size());
    Tensor arena;
    try {
      buffers_.fetch();
      const Offer offer({}, buffers_);
      Fields in(buffers, false);
      bases[0] = (arena = in.tensor()).data;
      for (size_t i = 1; i < bases.size(); ++i) bases[i] = (i < written ? in.tensor() : in.weights()).data;
    } catch (const Declined&) {
      throw std::runtime_error("a tensor that this step was recorded with has been freed");
    }
    const Kernels& kernels = active_kernels().steps;
    size_t done = 0;
    const auto run_loops = [&](size_t end) {
      for (; done < end; ++done) {
        PlacedLoop& placed = loops_[done];
        for (size_t line = 0; line < sizeof placed; line += 64) __builtin_prefetch(reinterpret_cast<char*>(&placed) + 2 * sizeof placed + line);
        for (int n = 0; n < placed.loop.count; ++n) placed.loop.operands[n].data = bases[placed.places[n].buffer] + placed.places[n].offset;
        if (!run_loop(placed.loop, kernels, threads)) throw nb::index_error("in a replayed step, an index is out of bounds");
      }
    };
    auto call = calls_.begin();
    const auto run_calls = [&](bool needing_threads) {
      for (; call != calls_.end() && call->needs_threads == needing_threads; ++call) {
        call->familiar.fetch();
        run_loops(call->after);
        call->familiar.fixed_begin = arena.data, call->familiar.fixed_end = arena.data + arena.shape[0];
        run_call(*call, threads);
      }
    };
    team_.start_step(threads);
    for (run_calls(true); call != calls_.end(); run_calls(true)) team_.hold([&] { run_calls(false); });
    run_loops(loops_.size());
  }

 private:
  void run_call(Call& call, int threads) {
    nb::object returned;
    if (call.kernel) {
      const Offer offer(call.results, call.familiar);
      returned = call.kernel(call.fields, threads, false);
    }
    if (!returned || !PyTuple_Check(returned.ptr())) {
      returned = nb::steal(PyObject_Call(call.function.ptr(), call.args.ptr(), call.kwargs.ptr()));
      if (!returned) throw nb::python_error();
    }
    const bool is_several = PyTuple_Check(returned.ptr()) || PyList_Check(returned.ptr());
    for (Py_ssize_t i = 0; i < PyTuple_GET_SIZE(call.results.ptr()); ++i) {
      const nb::handle slot = PyTuple_GET_ITEM(call.results.ptr(), i);
      if (slot.is_none()) continue;
      const nb::object result = is_several ? nb::object(returned[i]) : returned;
      if (!result.is(slot) && !copy_plainly(slot, result)) deliver_(call.function, i, slot, result);
    }
  }

  nb::object deliver_;
  Familiar buffers_;
  Team team_;
  std::vector<PlacedLoop> loops_;
  std::vector<Call> calls_;
};

}  // namespace

void bind_program(nb::module_& module) {
  nb::list kinds;
#define X(name) kinds.append(#name);
  OFFROAD_LOOPS(X)
#undef X
  module.attr("LOOPS") = kinds;
  nb::class_<Program>(module, "Program")
      .def(nb::init<nb::object>())
      .def("add_loop", &Program::add_loop)
      .def("add_call", &Program::add_call)
      .def("run", &Program::run);
}

}  // namespace offroad::steps
