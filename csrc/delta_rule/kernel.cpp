// The delta rule kernels of one instruction set. A lone token works on the state where it lies; all
// else stages the state as fp32.
#include "delta_rule/chunk.h"
#include "delta_rule/step.h"

namespace offroad::OFFROAD_ISA {
namespace {

// Pitches are an odd count of cache lines, which avoids set conflicts.
struct Buffers {
  Index key_pitch, value_pitch, state_rows;
  float *q, *k, *v, *beta, *state;

  Buffers(Arena& arena, const Problem& p)
      : key_pitch(round_up(p.dim_k, 32) + 16),
        value_pitch(round_up(p.dim_v, 32) + 16),
        state_rows(round_up(p.dim_k, kTileRows)),
        q(arena.take(kChunk * key_pitch)),
        k(arena.take(kChunk * key_pitch)),
        v(arena.take(kChunk * value_pitch)),
        beta(arena.take(kChunk * value_pitch)),
        state(arena.take(state_rows * value_pitch)) {}

  Token token(Index i) const { return {q + i * key_pitch, k + i * key_pitch, v + i * value_pitch, beta + i * value_pitch, 1}; }
};

// Rows are key dimensions.
Matrix state_of(const States& all, Index slot, const Unit& unit) {
  return {all.data + slot * all.slot + unit.head * all.head + unit.values.begin * all.value, all.key, all.value, all.dtype};
}

bool step_in_place(const Problem& p, const Buffers& b, const Unit& unit, const Unit& next) {
  const Sequence& s = *unit.sequence;
  const Index size = size_of(p.source.dtype), width = length(unit.values);
  const bool key_rows = p.source.value == size && p.target.value == size;
  const bool value_rows = p.source.key == size && p.target.key == size && p.dim_k % kLanes == 0;
  if (s.length != 1 || s.source < 0 || s.target < 0 || p.source.dtype != p.target.dtype || p.g_key.data ||
      p.g_value.data || p.dim_v % kLanes != 0 || !(key_rows || value_rows))
    return false;

  const char* from = state_of(p.source, s.source, unit).data;
  const char* ahead = next.sequence->source >= 0 ? state_of(p.source, next.sequence->source, next).data : nullptr;
  char* to = state_of(p.target, s.target, unit).data;
  Token token = b.token(0);
  load_token(p, unit, 0, token);
  with_float_format(p.source.dtype, [&](auto format) {
    using Format = decltype(format);
    const auto by_values = p.streams_through_l2 ? step_value_rows<Format, true> : step_value_rows<Format, false>;
    if (key_rows) step_key_rows<Format>({from, ahead, to, p.source.key, p.target.key, p.dim_k, width}, token);
    else by_values({from, ahead, to, p.source.value, p.target.value, width, p.dim_k}, token);
  });
  store_output(p, unit, 0, token.v);
  return true;
}

// The extra decays along each axis of the state. The second token's rows are free to hold them.
void decay_axes(const Problem& p, const Buffers& b, const Unit& unit, Index t) {
  const Token spare = b.token(1);
  const Index width = length(unit.values);
  fill_zero(spare.k, p.dim_k), fill_zero(spare.v, width);
  if (p.g_key.data)
    load_row(p.g_key.dtype, at(p.g_key, unit.sequence->outer, unit.sequence->start + t, unit.head), p.g_key.item, p.dim_k, spare.k);
  if (p.g_value.data) load_row(p.g_value.dtype, values_of(p.g_value, unit, t), p.g_value.item, width, spare.v);
  for (Index i = 0; i < width; ++i) spare.v[i] = __builtin_expf(spare.v[i]);
  for (Index r = 0; r < p.dim_k; ++r) {
    float* row = b.state + r * b.value_pitch;
    const float decay = __builtin_expf(spare.k[r]);
    for (Index i = 0; i < width; i += kLanes) store(row + i, load(row + i) * decay * load(spare.v + i));
  }
}

void step_staged(const Problem& p, const Buffers& b, const Unit& unit, Index t) {
  if (p.g_key.data || p.g_value.data) decay_axes(p, b, unit, t);
  Token token = b.token(0);
  load_token(p, unit, t, token);
  char* state = reinterpret_cast<char*>(b.state);
  const Index row = b.value_pitch * sizeof(float);
  step_key_rows<F32>({state, nullptr, state, row, row, p.dim_k, length(unit.values)}, token);
  store_output(p, unit, t, token.v);
}

// The next chunk's tokens; after the last chunk, also the state that is stored and the one that is loaded next.
void list_upcoming(const Problem& p, const Unit& unit, const Unit& next, Index first, Upcoming& upcoming) {
  const Sequence& s = *unit.sequence;
  for (Index t = first; t < lesser(first + kChunk, s.length); ++t) {
    for (const Operand* x : {&p.q, &p.k}) upcoming.add(at(*x, s.outer, s.start + t, unit.head / p.group), p.dim_k * size_of(x->dtype));
    for (const Operand* x : {&p.v, &p.out}) upcoming.add(values_of(*x, unit, t), length(unit.values) * size_of(x->dtype));
  }
  if (first + kLeastChunk <= s.length || length(unit.values) < p.dim_v) return;
  const auto add_state = [&](const States& all, Index slot, const Unit& owner) {
    if (slot >= 0) upcoming.add(state_of(all, slot, owner).data, p.dim_k * p.dim_v * size_of(all.dtype));
  };
  add_state(p.target, s.target, unit);
  if (next.sequence != unit.sequence || next.head != unit.head) add_state(p.source, next.sequence->source, next);
}

void advance_chunk(const Problem& p, const Buffers& b, const Unit& unit, const Unit& next, Index first) {
  Token tokens[kChunk];
  const Index count = lesser(kChunk, unit.sequence->length - first);
  for (Index i = 0; i < count; ++i) load_token(p, unit, first + i, tokens[i] = b.token(i), true);
  for (Index i = count; i < kChunk; ++i) {
    const Token blank = tokens[i] = b.token(i);
    fill_zero(blank.q, p.dim_k), fill_zero(blank.k, p.dim_k), fill_zero(blank.v, p.dim_v), fill_zero(blank.beta, p.dim_v);
  }
  Coupling coupling;
  couple(p, tokens, b.key_pitch, coupling);
  const Index panels = ceil_div(length(unit.values), kPanel);
  Upcoming upcoming;
  list_upcoming(p, unit, next, first + kChunk, upcoming);
  upcoming.pace = round_up(ceil_div(upcoming.bytes, panels * ceil_div(p.dim_k, kTileRows)), 64);
  for (Index panel = 0; panel < panels; ++panel)
    advance_panel(tokens, b.key_pitch, count, p.dim_k, coupling, b.state, b.value_pitch, panel * kPanel, upcoming);
  for (Index i = 0; i < count; ++i) store_output(p, unit, first + i, tokens[i].v);
}

void advance(const Problem& p, const Unit& unit, const Unit& next, char* scratch) {
  Arena arena{scratch};
  const Buffers b(arena, p);
  const Sequence& s = *unit.sequence;
  const Index width = length(unit.values);
  if (s.skipped) {
    fill_zero(b.v, width);
    for (Index t = 0; t < s.length; ++t) store_output(p, unit, t, b.v);
    return;
  }
  if (step_in_place(p, b, unit, next)) return;

  // Padding never reaches a result, but whatever was left in it might be slow to compute on.
  const bool padded = p.dim_k % 16 != 0 || width % kPanel != 0;
  if (padded) __builtin_memset(scratch, 0, arena.used);
  if (s.source >= 0) load_block(state_of(p.source, s.source, unit), p.dim_k, width, b.state, b.value_pitch);
  else fill_zero(b.state, b.state_rows * b.value_pitch);
  const auto save = [&](Index slot) {
    if (slot >= 0) store_block(state_of(p.target, slot, unit), p.dim_k, width, b.state, b.value_pitch);
  };
  Index t = 0;
  if (!s.each_target && !p.g_key.data && !p.g_value.data)
    for (; t + kLeastChunk <= s.length; t += kChunk) advance_chunk(p, b, unit, next, t);
  for (; t < s.length; ++t) {
    step_staged(p, b, unit, t);
    if (s.each_target) save(s.each_target[t]);
  }
  save(s.target);
}

size_t scratch_bytes(const Problem& p) {
  Arena arena{nullptr};
  Buffers(arena, p);
  return arena.used;
}

void prepare(const Preparation& p, Range tokens, float* row) {
  for (Index t = tokens.begin; t < tokens.end; ++t) {
    const auto copy_keys = [&](const Operand& from, const Operand& to) {
      for (Index head = 0; head < p.key_heads; ++head) {
        load_key(from, at(from, t, 0, head), p.dim_k, p.l2norm, 1, row);
        store_row(to.dtype, at(to, t, 0, head), to.item, p.dim_k, row);
      }
    };
    copy_keys(p.q, p.q_out), copy_keys(p.k, p.k_out);
    copy_row(p.v.dtype, at(p.v_out, t, 0, 0), p.v_out.item, at(p.v, t, 0, 0), p.v.item, p.heads * p.dim_v);
    for (Index head = 0; head < p.heads; ++head) {
      const float g = log_decay(p.gates, t, 0, head);
      p.g_out[t * p.heads + head] = p.g_exp ? __builtin_expf(g) : g;
      p.beta_out[t * p.heads + head] = strength(p.gates, t, 0, head)[0];
    }
  }
}

}  // namespace

extern const delta_rule::Kernels delta_rule_kernels = {scratch_bytes, advance, prepare};

}  // namespace offroad::OFFROAD_ISA
