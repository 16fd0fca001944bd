// Checks a delta rule call, cuts it into tasks and runs them. The rules are those of
// offroad/ops/delta_rule/validate.py, which words the errors.
#include <cmath>
#include <vector>

#include "delta_rule/packing.h"
#include "delta_rule/problem.h"
#include "isa.h"
#include "threads.h"

namespace offroad::delta_rule {
namespace {

// The fields of offroad.ops.delta_rule.call.Call, in order.
struct Call {
  Fields in;
  Tensor q = in.tensor(), k = in.tensor(), v = in.tensor(), g = in.tensor(), beta = in.tensor();
  Tensor A_log = in.tensor(), dt_bias = in.tensor(), g_key = in.tensor(), g_value = in.tensor();
  Tensor state = in.tensor(), slots = in.tensor(), accepted = in.tensor(), cu_seqlens = in.tensor(), out = in.tensor();
  Index max_seqlen = in.skip_none() ? INT64_MAX : in.integer(), first_slot = in.integer();
  bool has_scale = !in.skip_none();
  double scale = has_scale ? in.real() : 0, beta_scale = in.real(), softplus_beta = in.real(), softplus_threshold = in.real();
  bool l2norm = in.flag(), beta_sigmoid = in.flag(), state_v_first = in.flag();
  bool update = in.flag(), return_state = in.flag(), return_token_states = in.flag();
};

struct Sizes {
  Index rows, tokens, key_heads, heads, dim_k, dim_v, batch;
};

Sizes check_shapes(const Call& c) {
  Sizes n{};
  require(c.q.is_float() && (!c.state || (c.state.is_float() && c.state.rank == 4)) && bool(c.k) == bool(c.v));
  if (c.k) {
    require(c.q.rank == 4 && c.v.rank == 4);
    n = {c.q.shape[0], c.q.shape[1], c.q.shape[2], c.v.shape[2], c.q.shape[3], c.v.shape[3], 0};
    require(c.k.is_floats({n.rows, n.tokens, n.key_heads, n.dim_k}) && c.v.is_floats({n.rows, n.tokens, n.heads, n.dim_v}));
    require(c.g.absent_or_floats({n.rows, n.tokens, n.heads}));
    require(c.beta.absent_or_floats({n.rows, n.tokens, n.heads}) || c.beta.is_floats({n.rows, n.tokens, n.heads, n.dim_v}));
  } else {
    require(c.q.rank == 2 && c.state && !c.cu_seqlens);
    n = {c.q.shape[0], 1, 0, c.state.shape[1], c.state.shape[2 + c.state_v_first], c.state.shape[3 - c.state_v_first], 0};
    const Index keys = c.q.shape[1] - n.heads * n.dim_v;
    require(n.dim_k > 0 && keys % (2 * n.dim_k) == 0);
    n.key_heads = keys / (2 * n.dim_k);
    require(c.g.absent_or_floats({n.rows, n.heads}) && c.beta.absent_or_floats({n.rows, n.heads}));
  }
  require(n.key_heads > 0 && n.heads > 0 && n.heads % n.key_heads == 0 && n.dim_k > 0 && n.dim_v > 0);
  require(c.A_log.absent_or_floats({n.heads}) && c.dt_bias.absent_or_floats({n.heads}));
  require((!c.A_log || c.g) && (!c.dt_bias || c.A_log) && (!c.beta_sigmoid || c.beta));
  require(c.g_key.absent_or_floats({n.rows, n.tokens, n.heads, n.dim_k}));
  require(c.g_value.absent_or_floats({n.rows, n.tokens, n.heads, n.dim_v}));
  require(c.out.absent_or_floats({n.rows, n.tokens, n.heads, n.dim_v}) && !c.out.is_expanded());

  require(!c.cu_seqlens || (c.cu_seqlens.is_integer() && c.cu_seqlens.rank == 1 && n.rows == 1));
  n.batch = c.cu_seqlens ? c.cu_seqlens.shape[0] - 1 : n.rows;
  require(n.batch >= 0 && c.accepted.absent_or_integers({n.batch}) && (!c.accepted || c.slots));
  require(c.slots.absent_or_integers({n.batch}) ||
          (c.slots.rank == 2 && c.slots.shape[1] > 0 && c.slots.absent_or_integers({n.batch, c.slots.shape[1]})));
  if (c.state) {
    const Index first = c.state_v_first ? n.dim_v : n.dim_k, second = c.state_v_first ? n.dim_k : n.dim_v;
    require(c.state.is_floats({c.slots ? c.state.shape[0] : n.batch, n.heads, first, second}));
    require(!(c.update && c.state.is_expanded()));
  } else {
    require(!c.slots && !c.update);
  }
  require(c.update + c.return_state + c.return_token_states <= 1 && c.max_seqlen >= 0 && c.first_slot >= 0);
  require(std::isfinite(c.scale) && std::isfinite(c.beta_scale) && c.softplus_beta > 0 && !std::isnan(c.softplus_threshold));
  return n;
}

// -1 for a slot to skip.
Index slot_at(const Call& c, Index b, Index column) {
  const Index slot = c.slots.integer(b, column);
  require(slot < c.first_slot || slot < c.state.shape[0]);
  return slot < c.first_slot ? -1 : slot;
}

// `targets` has room for every token, so pointers into it stay good.
Sequence read_sequence(const Call& c, const Sizes& n, Index b, std::vector<Index>& targets) {
  const Range tokens = c.cu_seqlens ? span(c.cu_seqlens, b, n.tokens) : Range{0, n.tokens};
  Sequence s{c.cu_seqlens ? 0 : b, tokens.begin, length(tokens), false, c.state ? b : -1, -1, nullptr};
  require(s.length <= c.max_seqlen);
  if (c.slots) {
    const Index accepted = c.accepted && s.length > 0 ? c.accepted.integer(b) : 1;
    if (accepted < 1 || accepted > (c.slots.rank == 2 ? c.slots.shape[1] : 1)) {
      require(slot_at(c, b, 0) < 0);  // a padding row's count may be junk
      s.source = -1;
    } else {
      s.source = slot_at(c, b, accepted - 1);
    }
    s.skipped = s.source < 0;
  }
  if (s.skipped) return s;
  if (c.return_token_states || (c.update && c.slots.rank == 2)) {
    require(c.return_token_states || s.length <= c.slots.shape[1]);
    const Index first = s.outer * n.tokens + s.start;
    for (Index t = 0; t < s.length; ++t) targets[first + t] = c.update ? slot_at(c, b, t) : first + t;
    if (s.length == 1) s.target = targets[first];
    else s.each_target = targets.data() + first;
  } else if (c.return_state) {
    s.target = b;
  } else if (c.update && s.length > 0) {
    s.target = s.source;
  }
  return s;
}

States states_of(const Tensor& x, bool v_first) {
  if (!x) return {};
  return {x.data, x.stride[0], x.stride[1], x.stride[2 + v_first], x.stride[3 - v_first], x.dtype};
}

Operand per_head(const Tensor& x) {
  if (x.rank != 3) return x.rank == 2 ? heads_in_rows(x, 0, 1) : x.operand();
  return {x.data, x.stride[0], x.stride[1], x.stride[2], 0, x.dtype};
}

Problem describe(const Call& c, const Sizes& n) {
  Problem p{};
  const Index keys = n.key_heads * n.dim_k;
  p.q = c.k ? c.q.operand() : heads_in_rows(c.q, 0, n.dim_k);
  p.k = c.k ? c.k.operand() : heads_in_rows(c.q, keys, n.dim_k);
  p.v = c.k ? c.v.operand() : heads_in_rows(c.q, 2 * keys, n.dim_v);
  p.g_key = c.g_key.operand(), p.g_value = c.g_value.operand(), p.out = c.out.operand();
  p.gates = {per_head(c.g), per_head(c.beta), c.A_log.matrix(), c.dt_bias.matrix(), float(c.beta_scale),
             float(c.softplus_beta), float(c.softplus_threshold), c.beta_sigmoid, c.beta.rank == 4};
  p.source = p.target = states_of(c.state, c.state_v_first);
  p.heads = n.heads, p.group = n.heads / n.key_heads, p.dim_k = n.dim_k, p.dim_v = n.dim_v;
  p.scale = float(c.has_scale ? c.scale : 1 / std::sqrt(double(n.dim_k)));
  p.l2norm = c.l2norm, p.streams_through_l2 = streams_through_l2();
  return p;
}

void run(const Problem& p, const std::vector<Sequence>& sequences, int allowed) {
  Index tokens = 0, longest = 0;
  for (const Sequence& s : sequences) tokens += greater(s.length, 1), longest = greater(longest, s.length);
  const double state_items = double(p.heads) * p.dim_k * p.dim_v;
  const int threads = threads_for(4 * (tokens + sequences.size()) * state_items, allowed);  // moving a state costs a token

  // Heads are shared only when the longest sequence would leave threads idle.
  const Index wanted = longest < 16 ? 1 : ceil_div(threads * longest, tokens * p.heads);
  const Index share = round_up(ceil_div(p.dim_v, wanted), 32), shares = ceil_div(p.dim_v, share);
  const Index units = Index(sequences.size()) * p.heads * shares;
  const auto unit = [&](Index i) {
    const Index first = i % shares * share;
    return Unit{&sequences[i / shares / p.heads], i / shares % p.heads, {first, lesser(first + share, p.dim_v)}};
  };
  // States that fit the threads' caches go to the same thread each time.
  const bool cached = sequences.size() * state_items <= threads * double(1 << 17);
  const Index per_task = longest >= 16 ? 1 : lesser(ceil_div(units, threads), cached ? units : 32 / clamp(longest, 1, 8));

  const Kernels& kernels = active_kernels().delta_rule;
  const size_t bytes = kernels.scratch_bytes(p);
  const Scratch scratch(bytes * threads);
  // Threads start far apart: neighbouring heads' rows adjoin, and a prefetcher would take the other thread's lines.
  const Index each = ceil_div(ceil_div(units, per_task), threads);
  parallel_for(each * threads, threads, [&](Index turn, int thread) {
    const Index task = turn % threads * each + turn / threads;
    const Index end = lesser((task + 1) * per_task, units);
    for (Index i = task * per_task; i < end; ++i)
      kernels.advance(p, unit(i), unit(lesser(i + 1, end - 1)), scratch.data() + thread * bytes);
  });
}

}  // namespace

nb::object call(Fields fields, int threads) {
  const Call c{fields};
  const Sizes n = check_shapes(c);
  Problem p = describe(c, n);

  std::vector<Index> targets(c.return_token_states || c.slots.rank == 2 ? n.rows * n.tokens : 0);
  std::vector<Sequence> sequences;
  sequences.reserve(n.batch + 2);
  for (Index b = 0; b < n.batch; ++b) sequences.push_back(read_sequence(c, n, b, targets));
  if (c.cu_seqlens) {  // the tokens before and after all sequences
    const Index first = n.batch ? sequences.front().start : 0;
    const Index end = n.batch ? sequences.back().start + sequences.back().length : 0;
    for (const Range gap : {Range{0, first}, Range{end, n.tokens}})
      if (length(gap) > 0) sequences.push_back({0, gap.begin, length(gap), true, -1, -1, nullptr});
  }

  nb::object out = nb::none(), states = nb::none();
  const Tensor& v = c.k ? c.v : c.q;
  if (!c.out) p.out = allocate(out, v, v.dtype, {n.rows, n.tokens, n.heads, n.dim_v}).operand();
  if (c.return_state || c.return_token_states) {
    const Index first = c.state_v_first ? n.dim_v : n.dim_k, second = c.state_v_first ? n.dim_k : n.dim_v;
    const Tensor fresh = allocate(states, c.state ? c.state : v, c.return_token_states && c.state ? c.state.dtype : DType::f32,
                                  {c.return_state ? n.batch : n.rows * n.tokens, n.heads, first, second});
    bool any_skipped = false;
    for (const Sequence& s : sequences) any_skipped |= s.skipped;
    if (any_skipped) fresh.clear();
    p.target = states_of(fresh, c.state_v_first);
  }
  if (!sequences.empty()) {
    nb::gil_scoped_release unlocked;
    run(p, sequences, threads);
  }
  return nb::make_tuple(out, states);
}

}  // namespace offroad::delta_rule
