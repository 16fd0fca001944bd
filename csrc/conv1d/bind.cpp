// Checks a conv1d call, cuts it into tasks and runs them. The rules are those of
// offroad/ops/conv1d/validate.py, which words the errors.
#include <vector>

#include "conv1d/problem.h"
#include "isa.h"
#include "tensor.h"
#include "threads.h"

namespace offroad::conv1d {
namespace {

constexpr Index kPieceTokens = 128;

// The fields of offroad.ops.conv1d.call.Call, in order.
struct Call {
  Fields in;
  Tensor x = in.tensor(), weight = in.tensor(), bias = in.tensor(), state = in.tensor(), slots = in.tensor();
  Tensor cu_seqlens = in.tensor(), seq_idx = in.tensor(), has_history = in.tensor();
  Tensor accepted = in.tensor(), ring_positions = in.tensor(), out = in.tensor();
  Index null_slot = in.integer();
  bool silu = in.flag(), shift = in.flag(), update = in.flag(), return_state = in.flag();
};

Index check_shapes(const Call& c) {
  const Tensor &x = c.x, &state = c.state;
  require(x.is_float() && (x.rank == 2 || (x.rank == 3 && !c.cu_seqlens)));
  require(!c.cu_seqlens || (c.cu_seqlens.is_integer() && c.cu_seqlens.rank == 1));
  const Index batch = c.cu_seqlens ? c.cu_seqlens.shape[0] - 1 : x.shape[0], dim = x.shape[1];
  require(batch >= 0 && c.weight.rank == 2 && c.weight.shape[1] > 0 && c.weight.is_floats({dim, c.weight.shape[1]}));
  require(c.bias.absent_or_floats({dim}) && c.has_history.absent_or(DType::boolean, {batch}));
  for (const Tensor* each : {&c.slots, &c.accepted, &c.ring_positions}) require(each->absent_or_integers({batch}));
  require(!c.seq_idx || (x.rank == 3 && !c.update && !c.return_state && c.seq_idx.absent_or_integers({batch, x.shape[2]})));
  if (state) {
    require(state.is_float() && state.rank == 3 && state.shape[1] == dim && state.shape[2] >= c.weight.shape[1] - 1);
    require((c.slots || state.shape[0] >= batch) && !(c.update && state.is_expanded()));
    require(c.shift + bool(c.accepted) + bool(c.ring_positions) <= 1 && (!c.ring_positions || state.shape[2] > 0));
  } else {
    require(!c.slots && !c.has_history && !c.accepted && !c.ring_positions && !c.update);
  }
  require(!c.out || (x.rank == 2 ? c.out.is_floats({x.shape[0], dim}) : c.out.is_floats({batch, dim, x.shape[2]})));
  require(!c.out.is_expanded());
  return batch;
}

// False for a sequence to skip.
bool read_sequence(const Call& c, const Problem& p, Index b, Sequence& s) {
  const Range tokens = c.cu_seqlens ? span(c.cu_seqlens, b, p.tokens) : Range{0, p.tokens};
  s = {b, c.cu_seqlens ? 0 : b, tokens.begin, length(tokens), -1, false, 0, 0, 0};
  if (!c.state) return true;
  s.slot = c.slots ? c.slots.integer(b) : b;
  if (c.slots && (s.slot < 0 || s.slot == c.null_slot)) return false;
  require(s.slot < c.state.shape[0]);

  const Index columns = p.state_columns, lag = p.width - 1;
  s.has_history = !c.has_history || c.has_history.integer(b);
  s.write_count = p.history;
  if (c.accepted && s.length > 0) {
    const Index accepted = c.accepted.integer(b);
    require(1 <= accepted && accepted <= columns - lag + 1 && (!c.update || lag + s.length - 1 <= columns));
    s.read_column = accepted - 1;
    s.write_count = lag + s.length - 1;
  } else if (c.ring_positions) {
    const Index position = c.ring_positions.integer(b);
    require(position >= 0);
    s.read_column = (position % columns + columns - lag) % columns;
    s.write_count = lesser(s.length, columns);
    s.write_column = (position % columns + s.length - s.write_count) % columns;
  }
  if (!c.update || s.length == 0) s.write_count = 0;
  return true;
}

// From (batch, dim, tokens), or from (rows, dim), whose rows are tokens if `packed` and otherwise sequences.
Operand by_token(const Tensor& x, bool packed = false) {
  if (!x) return {};
  if (x.rank == 3) return {x.data, x.stride[0], x.stride[2], 0, x.stride[1], x.dtype};
  return {x.data, packed ? 0 : x.stride[0], packed ? x.stride[0] : 0, 0, x.stride[1], x.dtype};
}

// A result keeps the layout of x: channels last in memory, or tokens.
Operand allocate_like(nb::object& owner, const Tensor& x, bool packed, bool cleared) {
  const bool channels_last = x.rank == 3 && x.shape[2] > 1 && x.stride[1] <= x.stride[2];
  const Tensor out = channels_last ? allocate(owner, x, x.dtype, {x.shape[0], x.shape[2], x.shape[1]})
                                   : allocate(owner, x, x.dtype, x.shape, x.rank);
  if (cleared) out.clear();
  if (!channels_last) return by_token(out, packed);
  owner = owner.attr("mT");
  return {out.data, out.stride[0], out.stride[1], 0, out.stride[2], out.dtype};
}

bool can_go_directly(const Problem& p, const std::vector<Piece>& pieces) {
  for (const Operand* x : {&p.x, &p.out, &p.state})
    if (x->data && (x->dtype != p.x.dtype || x->item != size_of(x->dtype))) return false;
  for (const Piece& piece : pieces) {
    const Sequence& s = piece.sequence;
    const bool wraps = s.write_column > 0 || (s.has_history && s.read_column + p.history > p.state_columns);
    if (wraps || (s.length > kPassTokens && (p.out.data == p.x.data || s.write_count > s.length))) return false;
  }
  return (p.width == 3 || p.width == 4) && p.history == p.width - 1 && p.dim % kChannelGroup == 0 && !p.ids && !p.final.data;
}

void run(Problem& p, const std::vector<Piece>& pieces, Index tokens, int allowed) {
  // A task is a run of pieces and some channels: weights are staged once for the run.
  std::vector<Index> runs{0};
  for (Index i = 0, held = 0; i < Index(pieces.size()); ++i)
    if ((held += length(pieces[i].tokens)) >= kPieceTokens || i + 1 == Index(pieces.size())) runs.push_back(i + 1), held = 0;
  const Index run_count = runs.size() - 1;
  const int threads = threads_for(double(tokens) * p.dim * (p.width + 28), allowed);
  const Index wanted = run_count >= 4 * threads ? 1 : run_count == 1 ? threads : 2 * threads;
  const Index share = round_up(ceil_div(p.dim, wanted), kChannelGroup), shares = ceil_div(p.dim, share);
  p.direct = can_go_directly(p, pieces);
  p.block = lesser(share, p.direct ? 1024 : tokens <= 2 * Index(pieces.size()) ? 512 : 256);

  const Kernels& kernels = active_kernels().conv1d;
  const size_t bytes = kernels.scratch_bytes(p);
  const Scratch scratch(bytes * threads);
  parallel_for(run_count * shares, threads, [&](Index task, int thread) {
    const Index first = runs[task / shares], channel = task % shares * share;
    kernels.convolve(p, &pieces[first], runs[task / shares + 1] - first, {channel, lesser(channel + share, p.dim)},
                     scratch.data() + thread * bytes);
  });
}

}  // namespace

nb::object call(Fields fields, int threads) {
  const Call c{fields};
  const Index batch = check_shapes(c);
  const bool packed = bool(c.cu_seqlens);
  Problem p{};
  p.x = by_token(c.x, packed), p.state = by_token(c.state), p.bias = c.bias.matrix();
  p.weight = {c.weight.data, c.weight.stride[1], c.weight.stride[0], c.weight.dtype};
  p.dim = c.x.shape[1], p.width = c.weight.shape[1], p.silu = c.silu;
  p.tokens = packed ? c.x.shape[0] : c.x.rank == 3 ? c.x.shape[2] : 1;
  p.state_columns = c.state ? c.state.shape[2] : 0;
  p.history = c.state && c.shift ? p.state_columns : p.width - 1;

  // A later piece reads the tokens before it, which an `out` over x would have replaced.
  const Index piece_tokens = c.out ? p.tokens : greater(kPieceTokens, p.width);
  std::vector<Piece> pieces;
  pieces.reserve(batch);
  Index tokens = 0, live = 0;
  for (Index b = 0; b < batch; ++b) {
    Sequence s;
    if (!read_sequence(c, p, b, s)) continue;
    ++live, tokens += s.length;
    if (s.length == 0 && c.return_state) pieces.push_back({s, {0, 0}});
    for (Index t = 0; t < s.length; t += piece_tokens) pieces.push_back({s, {t, lesser(t + piece_tokens, s.length)}});
  }
  std::vector<Index> ids;
  for (Index b = 0; c.seq_idx && b < batch; ++b)
    for (Index t = 0; t < p.tokens; ++t) ids.push_back(c.seq_idx.integer(b, t));
  p.ids = c.seq_idx ? ids.data() : nullptr;

  nb::object out = nb::none(), final = nb::none();
  p.out = c.out ? by_token(c.out, packed) : allocate_like(out, c.x, packed, tokens < p.tokens * (packed ? 1 : batch));
  if (c.return_state) {
    const Tensor states = allocate(final, c.x, c.x.dtype, {batch, p.dim, p.width - 1});
    if (live < batch) states.clear();
    p.final = by_token(states);
  }
  if (p.dim > 0 && !pieces.empty()) {
    nb::gil_scoped_release unlocked;
    run(p, pieces, tokens, threads);
  }
  return nb::make_tuple(out, final);
}

}  // namespace offroad::conv1d
