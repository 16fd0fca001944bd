// RMS, layer and L2 norms, a group of one row at a time.
#include "formats.h"
#include "norm/problem.h"

namespace offroad::OFFROAD_ISA {
namespace {

using namespace norm;

struct Buffers {
  Index pitch;
  float *x, *other, *weight, *bias;

  Buffers(Arena& arena, const Problem& p)
      : pitch(round_up(p.group_size, kLanes)),
        x(arena.take(pitch)),
        other(arena.take(pitch)),
        weight(arena.take(p.groups * pitch)),
        bias(arena.take(p.groups * pitch)) {}
};

void normalize_group(const Problem& p, const Buffers& b, const Index* index, Index group) {
  const Index size = p.group_size;
  const auto address = [&](const Rows& rows) {
    char* item = rows.data + group * size * rows.item;
    for (int i = 0; i < p.axes; ++i) item += index[i] * rows.stride[i];
    return item;
  };
  const auto gate = [&](Index i) {
    const Vec z = load(b.other + i);
    return p.sigmoid_gate ? sigmoid(z) : z * sigmoid(z);
  };

  load_row(p.x.dtype, address(p.x), p.x.item, size, b.x);
  if (p.residual.data) {
    load_row(p.residual.dtype, address(p.residual), p.residual.item, size, b.other);
    for (Index i = 0; i < size; i += kLanes) store(b.x + i, load(b.x + i) + load(b.other + i));
  }
  if (p.sum.data) store_row(p.sum.dtype, address(p.sum), p.sum.item, size, b.x);
  if (p.gate.data) load_row(p.gate.dtype, address(p.gate), p.gate.item, size, b.other);
  if (p.gate.data && p.gate_first)
    for (Index i = 0; i < size; i += kLanes) store(b.x + i, load(b.x + i) * gate(i));
  if (p.centered) {
    Vec total{};
    for (Index i = 0; i < size; i += kLanes) total += load(b.x + i);
    const Vec mean = fold_sum(total) / float(size);
    for (Index i = 0; i < size; i += kLanes) store(b.x + i, load(b.x + i) - mean);
    for (Index i = size; i < b.pitch; ++i) b.x[i] = 0;
  }

  const float factor = 1 / __builtin_sqrtf(dot(b.x, b.x, size) / (p.l2 ? 1 : float(size)) + p.eps);
  const float *weight = b.weight + group * b.pitch, *bias = b.bias + group * b.pitch;
  const bool weighted = p.weight.data, biased = p.bias.data, gated = p.gate.data && !p.gate_first;
  for (Index i = 0; i < size; i += kLanes) {
    Vec y = load(b.x + i) * factor;
    if (weighted) y *= load(weight + i);
    if (biased) y += load(bias + i);
    store(b.x + i, gated ? y * gate(i) : y);
  }
  store_row(p.out.dtype, address(p.out), p.out.item, size, b.x);
}

void normalize(const Problem& p, Range rows, char* scratch) {
  Arena arena{scratch};
  const Buffers b(arena, p);
  const auto stage = [&](const Matrix& from, float* to) {
    for (Index group = 0; from.data && group < p.groups; ++group)
      load_row(from.dtype, from.data + group * p.group_size * from.column, from.column, p.group_size, to + group * b.pitch);
  };
  stage(p.weight, b.weight), stage(p.bias, b.bias);

  Index index[kMostAxes] = {};
  for (Index i = p.axes - 1, rest = rows.begin; i >= 0; rest /= p.shape[i--]) index[i] = rest % p.shape[i];
  for (Index row = rows.begin; row < rows.end; ++row) {
    for (Index group = 0; group < p.groups; ++group) normalize_group(p, b, index, group);
    for (int i = p.axes - 1; i >= 0 && ++index[i] == p.shape[i]; --i) index[i] = 0;
  }
}

size_t scratch_bytes(const Problem& p) {
  Arena arena{nullptr};
  Buffers(arena, p);
  return arena.used;
}

}  // namespace

extern const norm::Kernels norm_kernels = {scratch_bytes, normalize};

}  // namespace offroad::OFFROAD_ISA
