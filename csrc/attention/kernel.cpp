// The attention kernels of one instruction set.
#include "attention/decode.h"
#include "attention/prefill.h"

namespace offroad::OFFROAD_ISA {

// Both kernels' scratch also has room for the rows that append and merge need.
static size_t scratch_bytes(const Problem& p, Index most_rows) {
  const Widths w(p);
  Arena for_decode{nullptr}, for_prefill{nullptr};
  DecodeScratch(for_decode, w, p.kv_heads * round_up(lesser(most_rows, kDecodeRows), 4));
  if (most_rows > kDecodeRows) PrefillScratch(for_prefill, w, ceil_div(lesser(most_rows, kTileRows), kPanelRows));
  return greater(for_decode.used, for_prefill.used);
}

static void append(const Problem& p, const Sequence& s, Range tokens, char* scratch) {
  float* row = reinterpret_cast<float*>(scratch);
  for (Index token = tokens.begin; token < tokens.end; ++token) {
    char *key, *value;
    locate(p, s, s.new_slot + token, 1, &key, &value);
    for (Index head = 0; head < p.kv_heads; ++head, key += p.k.head, value += p.v.head) {
      const char* new_key = at(p.k_new, s.new_outer, s.new_start + token, head);
      if (p.cos.data) {
        load_row(p.dtype, new_key, p.k_new.item, p.dim, row);
        rotate(p, s.rotary_start + token, row, row + Widths(p).key);
        store_row(p.dtype, key, p.k.item, p.dim, row);
      } else {
        copy_row(p.dtype, key, p.k.item, new_key, p.k_new.item, p.dim);
      }
      copy_row(p.dtype, value, p.v.item, at(p.v_new, s.new_outer, s.new_start + token, head), p.v_new.item, p.dim_v);
    }
  }
}

static void attend(const Problem& p, const Task& task, char* scratch) {
  if (p.sequences[task.sequence].q_len * p.group <= kDecodeRows) return decode(p, task, scratch);
  for (Index head = task.heads.begin; head < task.heads.end; ++head)
    prefill(p, {task.sequence, {head, head + 1}, task.rows, task.keys, task.partial}, scratch);
}

static void merge(const Problem& p, const Task& whole, Index splits, char* scratch) {
  const Index width = partial_width(p), split_floats = p.kv_heads * length(whole.rows) * width;
  float* sum = reinterpret_cast<float*>(scratch);
  for (Index head = whole.heads.begin; head < whole.heads.end; ++head) {
    Row row(p, 0);
    for (Index r = 0; r < length(whole.rows); ++r, row.advance(p)) {
      const float* parts = partial_row(p, whole, head, row);
      float maximum = -kInfinity, total = 0;
      for (Index i = 0; i < splits; ++i)
        if (const float own = parts[i * split_floats + width - 2]; own > maximum) maximum = own;
      fill_zero(sum, p.dim_v);
      for (Index i = 0; i < splits; ++i) {
        const float* part = parts + i * split_floats;
        const float weight = exp2(part[width - 2] - (maximum == -kInfinity ? 0 : maximum));
        total += weight * part[width - 1];
        for (Index d = 0; d < p.dim_v; d += kLanes) store(sum + d, load(sum + d) + weight * load(part + d));
      }
      finish_row(p, whole.sequence, head, row, sum, maximum, total);
    }
  }
}

extern const attention::Kernels attention_kernels = {kPanelRows, kTileRows, scratch_bytes, append, attend, merge};

}  // namespace offroad::OFFROAD_ISA
