// One sample of torch.multinomial: the item with the largest weight over an exponential variate. torch takes a
// logarithm for every item. Here only an item that could win gets one.
#include <cfloat>
#include <cmath>

#include "sampling/rows.h"

namespace offroad::sampling {
namespace {

Index winner_of(const float* weights, const double* uniforms, Index count) {
  Index winner = 0;
  float best = 0;
  for_each_wanted(weights, count, [](float weight) { return weight > 0; }, [&](Index i) {
    // A variate is no less than its uniform number. The margin is for rounding.
    if (weights[i] < 0.999 * best * uniforms[i]) return;
    const float score = weights[i] / float(-std::log1p(-uniforms[i]));
    if (score > best) best = score, winner = i;
  });
  return winner;
}

}  // namespace

// (weights). The call is invalid unless each row is a distribution.
nb::object check_weights(Fields in, int) {
  const Rows rows(in.tensor());
  for (Index row = 0; row < rows.count; ++row) {
    int ordinary = 0, positive = 0;
    for (const float* x = rows[row]; x < rows[row + 1]; ++x) ordinary += (*x >= 0) & (*x <= FLT_MAX), positive += *x >= FLT_MIN;
    require(ordinary == rows.width && positive > 0);
  }
  return nb::tuple();
}

// (checked weights, a float64 uniform number for each).
nb::object draw(Fields in, int) {
  const Tensor weights = in.tensor(), uniforms = in.tensor();
  const Rows rows(weights);
  require(uniforms.is(DType::i64, {rows.count, rows.width}) && uniforms.is_contiguous());  // a view, for want of that dtype
  nb::object out;
  const Tensor winners = allocate(out, weights, DType::i64, {rows.count, 1});
  {
    nb::gil_scoped_release unlocked;
    for (Index row = 0; row < rows.count; ++row)
      reinterpret_cast<Index*>(winners.data)[row] = winner_of(rows[row], reinterpret_cast<double*>(uniforms.data) + row * rows.width, rows.width);
  }
  return nb::make_tuple(out);
}

}  // namespace offroad::sampling
