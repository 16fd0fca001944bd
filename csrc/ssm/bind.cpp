// Checks a state space call, cuts it into tasks and runs them. The rules are those of
// offroad/ops/ssm/validate.py, which words the errors.
#include <algorithm>
#include <numeric>
#include <vector>

#include "isa.h"
#include "ssm/problem.h"
#include "tensor.h"
#include "threads.h"

namespace offroad::ssm {
namespace {

// The fields of offroad.ops.ssm.call.Call, in order.
struct Call {
  Fields in;
  Tensor x = in.tensor(), dt = in.tensor(), A = in.tensor(), B = in.tensor(), C = in.tensor();
  Tensor D = in.tensor(), z = in.tensor(), dt_bias = in.tensor();
  Tensor state = in.tensor(), slots = in.tensor(), seq_idx = in.tensor(), ends = in.tensor();
  double dt_min = in.real(), dt_max = in.real();
  bool softplus = in.flag(), update = in.flag(), return_state = in.flag(), tokens_last = in.flag();
};

// Repeats a tensor along a new axis.
void insert_axis(Tensor& x, int axis, Index size = 1) {
  if (!x) return;
  require(axis <= x.rank && x.rank < 4);
  for (int i = x.rank++; i > axis; --i) x.shape[i] = x.shape[i - 1], x.stride[i] = x.stride[i - 1];
  x.shape[axis] = size, x.stride[axis] = 0;
}

struct Sizes {
  Index batch, tokens, heads, channels, size;
};

// Also gives every tensor its full rank.
Sizes check_shapes(Call& c) {
  const int rank = c.x.rank;
  require(c.x.is_float() && 2 <= rank && rank <= 4 && (rank == 4 || !(c.seq_idx || c.ends || c.tokens_last)));
  if (rank == 2) {
    require(c.dt.rank == 2 && c.A.rank == 2 && (!c.D || c.D.rank == 1) && (!c.dt_bias || c.dt_bias.rank == 1));
    for (Tensor* x : {&c.x, &c.dt, &c.B, &c.C, &c.z, &c.state}) insert_axis(*x, 1);
    for (Tensor* x : {&c.A, &c.D, &c.dt_bias}) insert_axis(*x, 0);
  }
  if (rank < 4)
    for (Tensor* x : {&c.x, &c.dt, &c.B, &c.C, &c.z}) insert_axis(*x, 1);
  require(c.B.rank == 4 && c.C.rank == 4);
  const Sizes n{c.x.shape[0], c.x.shape[1], c.x.shape[2], c.x.shape[3], c.B.shape[3]};
  require(n.heads > 0 && n.channels > 0 && n.size > 0);
  for (const Tensor* x : {&c.B, &c.C})
    require(x->is_floats({n.batch, n.tokens, x->shape[2], n.size}) && x->shape[2] > 0 && n.heads % x->shape[2] == 0);
  if (c.dt.rank == 3) insert_axis(c.dt, 3, n.channels);
  if (c.A.rank == 1) insert_axis(c.A, 1, n.channels), insert_axis(c.A, 2, n.size);
  for (Tensor* x : {&c.D, &c.dt_bias}) {
    if (x->rank == 1) insert_axis(*x, 1, n.channels);
    require(x->absent_or_floats({n.heads, n.channels}));
  }
  require(c.dt.is_floats({n.batch, n.tokens, n.heads, n.channels}) && c.A.is_floats({n.heads, n.channels, n.size}));
  require(c.z.absent_or_floats({n.batch, n.tokens, n.heads, n.channels}));
  require(c.slots.absent_or_integers({n.batch}) && c.seq_idx.absent_or_integers({n.batch, n.tokens}));
  require(!c.ends || (c.ends.is_integer() && c.ends.rank == 1 && n.batch == 1 && !c.slots));
  if (c.state) {
    require(c.state.rank == 4 && c.state.is_floats({c.slots ? c.state.shape[0] : n.batch, n.heads, n.channels, n.size}));
    require(!(c.update && (c.return_state || c.state.is_expanded())));
  } else {
    require(!c.slots && !c.update);
  }
  require(c.dt_min <= c.dt_max);
  return n;
}

// Breaks a row's tokens where its id changes, and where a state is picked.
void add_segments(const Call& c, Index b, Index tokens, std::vector<Segment>& segments) {
  std::vector<std::pair<Index, Index>> picks;  // (tokens so far, slot)
  for (Index i = 0; c.ends && i < c.ends.shape[0]; ++i) {
    picks.emplace_back(c.ends.integer(i), i);
    require(0 <= picks.back().first && picks.back().first <= tokens);
  }
  std::sort(picks.begin(), picks.end());
  picks.emplace_back(tokens, -1);
  Segment open{{0, 0}, false, -1};
  Index id = 0;  // the first state is that of id 0
  for (const auto& [end, slot] : picks) {
    for (Index t = open.tokens.begin; c.seq_idx && t < end; ++t) {
      if (c.seq_idx.integer(b, t) == id) continue;
      segments.push_back({{open.tokens.begin, t}, open.reset, -1});
      open = {{t, t}, true, -1}, id = c.seq_idx.integer(b, t);
    }
    segments.push_back({{open.tokens.begin, end}, open.reset, slot});
    open = {{end, end}, false, -1};
  }
}

States states_of(Tensor x) {
  if (!x) return {};
  if (x.rank == 3) insert_axis(x, 1);
  return {x.data, x.stride[0], x.stride[1], x.stride[2], x.stride[3], x.dtype};
}

Problem describe(const Call& c, const Sizes& n, Index lanes) {
  Problem p{};
  p.x = c.x.operand(), p.dt = c.dt.operand(), p.B = c.B.operand(), p.C = c.C.operand(), p.z = c.z.operand();
  p.A = {c.A.data, 0, c.A.stride[0], c.A.stride[1], c.A.stride[2], c.A.dtype};
  p.source = p.target = states_of(c.state);
  p.D = c.D.matrix(), p.dt_bias = c.dt_bias.matrix();
  p.tokens = n.tokens, p.size = n.size;
  p.heads_per_B = n.heads / c.B.shape[2], p.heads_per_C = n.heads / c.C.shape[2];
  p.dt_min = float(c.dt_min), p.dt_max = float(c.dt_max), p.softplus = c.softplus;
  p.one_decay = p.A.channel == 0 && p.A.item == 0 && p.dt.item == 0 && p.dt_bias.column == 0;
  const bool in_place = n.tokens == 1 && c.update && !c.seq_idx && !c.ends && n.size % lanes == 0 &&
                        p.source.item == size_of(p.source.dtype) &&
                        (p.one_decay || (p.A.dtype == DType::f32 && p.A.item == 4));
  p.method = in_place ? Method::step : p.one_decay ? Method::chunked : Method::selective;
  return p;
}

// Sets the size of a unit. Returns the span of heads that no unit crosses.
Index size_units(Problem& p, const Sizes& n, int threads) {
  const Index parts = ceil_div(threads, n.batch);  // of a row, so that each thread has work
  const Index channels = round_up(ceil_div(n.channels, ceil_div(parts, n.heads)), 16);
  if (p.method == Method::selective) {  // blocks are long in the direction that is contiguous
    p.unit_heads = 1, p.unit_channels = lesser(channels, p.x.token < p.x.item ? 32 : 64);
    return 1;
  }
  if (p.method == Method::step) {
    p.unit_heads = ceil_div(n.heads, parts), p.unit_channels = lesser(channels, 4096);
    return n.heads;
  }
  // Heads share their scores, as many as keep their states in L2, in shares that come out even.
  const Index span = std::gcd(p.heads_per_B, p.heads_per_C);
  p.unit_channels = lesser(channels, 64);
  const Index others = n.batch * (n.heads / span) * ceil_div(n.channels, p.unit_channels);
  Index shares = ceil_div(span, greater(1, (1 << 16) / (p.unit_channels * n.size)));
  while (shares < span && shares * others < 4 * threads && shares * others % threads) ++shares;
  p.unit_heads = ceil_div(span, shares);
  return span;
}

void run(Problem& p, const Sizes& n, const std::vector<Row>& rows, const Kernels& kernels, int allowed) {
  const double items = double(n.batch) * greater(n.tokens, 1) * n.heads * n.channels * n.size;
  const int threads = threads_for(items * (p.one_decay ? 4 : 24), allowed);
  const Index span = size_units(p, n, threads);
  const Index blocks = ceil_div(n.channels, p.unit_channels), shares = ceil_div(span, p.unit_heads);
  const Index per_row = n.heads / span * shares * blocks;
  const size_t bytes = kernels.scratch_bytes(p);
  const Scratch scratch(bytes * threads);
  parallel_for(n.batch * per_row, threads, [&](Index task, int thread) {
    const Index share = task % per_row / blocks, base = share / shares * span;
    const Index head = base + share % shares * p.unit_heads, channel = task % blocks * p.unit_channels;
    const Unit unit{&rows[task / per_row],
                    {head, lesser(head + p.unit_heads, base + span)},
                    {channel, lesser(channel + p.unit_channels, n.channels)}};
    kernels.advance(p, unit, scratch.data() + thread * bytes);
  });
}

}  // namespace

nb::object call(Fields fields, int threads) {
  Call c{fields};
  const Tensor given = c.x;
  const Sizes n = check_shapes(c);
  const Kernels& kernels = active_kernels().ssm;
  Problem p = describe(c, n, kernels.lanes);

  std::vector<Row> rows;
  std::vector<Segment> segments;
  bool any_skipped = false;
  for (Index b = 0; b < n.batch; ++b) {
    const Index slot = c.slots ? c.slots.integer(b) : b, first = segments.size();
    require(!c.slots || slot < c.state.shape[0]);
    if (p.method != Method::step) add_segments(c, b, n.tokens, segments);
    const Index target = c.return_state ? b : c.update ? slot : -1;
    rows.push_back({b, slot < 0, c.state ? slot : -1, target, {first, Index(segments.size())}});
    any_skipped |= slot < 0;
  }
  p.segments = segments.data();

  const auto fresh = [&](nb::object& owner, DType dtype, const Index* shape, int rank) {
    const Tensor result = allocate(owner, given, dtype, shape, rank);
    const Index items = std::accumulate(shape, shape + rank, Index{1}, std::multiplies<>());
    if (any_skipped) std::fill_n(result.data, items * size_of(dtype), 0);
    return result;
  };
  const auto fresh_states = [&](nb::object& owner, Index count) {
    const Index full[] = {count, n.heads, n.channels, n.size}, flat[] = {count, n.channels, n.size};
    return states_of(given.rank == 2 ? fresh(owner, DType::f32, flat, 3) : fresh(owner, DType::f32, full, 4));
  };
  nb::object out = nb::none(), last = nb::none(), picked = nb::none();
  const Index turned[] = {n.batch, n.heads, n.channels, n.tokens};
  Tensor y = fresh(out, given.dtype, c.tokens_last ? turned : given.shape, given.rank);
  while (y.rank < 4) insert_axis(y, 1);
  p.out = c.tokens_last ? Operand{y.data, y.stride[0], y.stride[3], y.stride[1], y.stride[2], y.dtype} : y.operand();
  if (c.return_state) p.target = fresh_states(last, n.batch);
  if (c.ends) p.picked = fresh_states(picked, c.ends.shape[0]);
  if (n.batch > 0) {
    nb::gil_scoped_release unlocked;
    run(p, n, rows, kernels, threads);
  }
  return nb::make_tuple(out, last, picked);
}

}  // namespace offroad::ssm
