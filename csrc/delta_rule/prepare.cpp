// Checks and runs the split of packed rows into the delta rule's inputs. The rules are those of
// offroad/ops/delta_rule/prepare/call.py.
#include <cmath>

#include "delta_rule/packing.h"
#include "delta_rule/problem.h"
#include "isa.h"
#include "threads.h"

namespace offroad::delta_rule {

nb::object prepare(Fields in, int allowed) {
  const Tensor qkv = in.tensor(), a = in.tensor(), b = in.tensor(), A_log = in.tensor(), dt_bias = in.tensor();
  Preparation p{};
  p.key_heads = in.integer(), p.dim_k = in.integer(), p.dim_v = in.integer();
  const double beta_scale = in.real();
  p.l2norm = in.flag(), p.g_exp = in.flag();

  require(qkv.is_float() && qkv.rank == 2 && A_log.is_float() && A_log.rank == 1 && std::isfinite(beta_scale));
  const Index tokens = qkv.shape[0], width = qkv.shape[1];
  p.heads = A_log.shape[0];
  for (const Index size : {p.key_heads, p.heads, p.dim_k, p.dim_v}) require(0 < size && size <= lesser(width, 1 << 30));
  const Index keys = p.key_heads * p.dim_k;
  require(width == 2 * keys + p.heads * p.dim_v && dt_bias.is_floats({p.heads}));
  require(a.is_floats({tokens, p.heads}) && b.is_floats({tokens, p.heads}));

  p.q = heads_in_rows(qkv, 0, p.dim_k), p.k = heads_in_rows(qkv, keys, p.dim_k), p.v = heads_in_rows(qkv, 2 * keys, p.dim_v);
  p.gates = {heads_in_rows(a, 0, 1), heads_in_rows(b, 0, 1), A_log.matrix(), dt_bias.matrix(), float(beta_scale), 1, 20, true, false};
  nb::object q, k, v, g, beta;
  const auto heads = [&](nb::object& owner, Index count, Index dim) {
    const Tensor x = allocate(owner, qkv, qkv.dtype, {tokens, count, dim});
    return Operand{x.data, x.stride[0], 0, x.stride[1], x.stride[2], x.dtype};
  };
  p.q_out = heads(q, p.key_heads, p.dim_k), p.k_out = heads(k, p.key_heads, p.dim_k), p.v_out = heads(v, p.heads, p.dim_v);
  p.g_out = reinterpret_cast<float*>(allocate(g, qkv, DType::f32, {tokens, p.heads}).data);
  p.beta_out = reinterpret_cast<float*>(allocate(beta, qkv, DType::f32, {tokens, p.heads}).data);
  {
    nb::gil_scoped_release unlocked;
    const int threads = threads_for(16.0 * tokens * width, allowed);
    const Index pitch = round_up(p.dim_k, 16), per_task = ceil_div(greater(tokens, 1), 4 * threads);
    const Scratch scratch(pitch * sizeof(float) * threads);
    const Kernels& kernels = active_kernels().delta_rule;
    parallel_for(ceil_div(tokens, per_task), threads, [&](Index task, int thread) {
      kernels.prepare(p, {task * per_task, lesser((task + 1) * per_task, tokens)},
                      reinterpret_cast<float*>(scratch.data()) + thread * pitch);
    });
  }
  return nb::make_tuple(q, k, v, g, beta);
}

}  // namespace offroad::delta_rule
