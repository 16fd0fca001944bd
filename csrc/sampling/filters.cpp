// Top-k and top-p, which rule scores out by making them minus infinity. A NaN makes a call invalid.
#include <algorithm>
#include <cmath>
#include <cstring>
#include <functional>
#include <numeric>
#include <vector>

#include "sampling/rows.h"
#include "threads.h"

namespace offroad::sampling {
namespace {

constexpr float kRuledOut = -INFINITY;

// Calls fill(row, its result) for each row.
template <class Fill>
nb::object map_rows(const Tensor& scores, Fill fill) {
  const Rows rows(scores);
  nb::object out;
  const Rows results(allocate(out, scores, DType::f32, {rows.count, rows.width}));
  {
    nb::gil_scoped_release unlocked;
    for (Index row = 0; row < rows.count; ++row) fill(row, results[row]);
  }
  return nb::make_tuple(out);
}

void keep_from(float least, const float* scores, Index count, float* out) {
  for (Index i = 0; i < count; ++i) out[i] = scores[i] < least ? kRuledOut : scores[i];
}

float kth_largest(const float* scores, Index count, Index k) {
  std::vector<float> heap(k, kRuledOut);
  float least = kRuledOut;
  for_each_wanted(scores, count, [&](float x) { return !(x <= least); }, [&](Index i) {
    require(!std::isnan(scores[i]));
    std::pop_heap(heap.begin(), heap.end(), std::greater<>());
    heap.back() = scores[i];
    std::push_heap(heap.begin(), heap.end(), std::greater<>());
    least = heap.front();
  });
  return least;
}

void radix_sort(float* items, Index count) {
  const Scratch spare(count * sizeof(float));
  float *from = items, *to = reinterpret_cast<float*>(spare.data());
  for (int shift = 0; shift < 32; shift += 8, std::swap(from, to)) {
    const auto digit = [shift](float x) {
      int32_t bits;
      std::memcpy(&bits, &x, sizeof bits);
      return uint32_t(bits ^ (bits >> 31 | INT32_MIN)) >> shift & 255;
    };
    uint32_t starts[257] = {};
    for (Index i = 0; i < count; ++i) ++starts[digit(from[i]) + 1];
    std::partial_sum(starts, starts + 257, starts);
    for (Index i = 0; i < count; ++i) to[starts[digit(from[i])]++] = from[i];
  }
}

// Rules out the scores that torch's sort would put before `place`. Among equal ones, that depends on how it partitions:
// as libstdc++'s introsort, about a median of three. Only the side that holds `place` needs following.
void rule_out_as_sorted(const float* scores, Index count, Index place, float* out) {
  struct Item {
    float score;
    int32_t index;
    bool operator<(const Item& other) const { return score < other.score; }
  };
  const Scratch scratch(count * sizeof(Item));
  Item* const items = reinterpret_cast<Item*>(scratch.data());
  for (Index i = 0; i < count; ++i) items[i] = {scores[i], int32_t(i)};
  Item *first = items, *end = first + count, *const cut = first + place;
  for (int depth = 2 * std::ilogb(double(count)); end - first > 16; --depth) {
    require(depth > 0);  // it would turn to heapsort
    Item *a = first + 1, *b = first + (end - first) / 2, *c = end - 1;
    if (!(*a < *b)) std::swap(a, b);
    std::swap(*first, *b < *c ? *b : *a < *c ? *c : *a);
    const Item pivot = *first;
    Item* left = first + 1;
    for (Item* right = end - 1;; std::swap(*left++, *right--)) {
      while (*left < pivot) ++left;
      while (pivot < *right) --right;
      if (left >= right) break;
    }
    (cut < left ? end : first) = left;
  }
  std::stable_sort(first, end);
  std::fill_n(out, count, kRuledOut);
  for (const Item* kept = cut; kept < items + count; ++kept) out[kept->index] = kept->score;
}

}  // namespace

// (scores, k). Scores that equal the k-th largest all stay.
nb::object top_k(Fields in, int) {
  const Tensor scores = in.tensor();
  const Rows rows(scores);
  const Index k = lesser(in.integer(), rows.width);
  require(k > 0);
  return map_rows(scores, [&](Index row, float* out) { keep_from(kth_largest(rows[row], rows.width, k), rows[row], rows.width, out); });
}

// (scores). Each row's values in ascending order. A row needs a finite score, and none that is infinitely large.
nb::object ascending(Fields in, int) {
  const Tensor scores = in.tensor();
  const Rows rows(scores);
  return map_rows(scores, [&](Index row, float* out) {
    float *const end = out + rows.width, *finite = end;
    for_each_wanted(rows[row], rows.width, [](float x) { return x != kRuledOut; }, [&](Index i) { require(std::isfinite(*--finite = rows[row][i])); });
    require(finite < end);
    std::fill(out, finite, kRuledOut);
    radix_sort(finite, end - finite);
  });
}

// (scores, `ascending` of them, its softmax, mass, least kept). Rules out the lowest scores, up to that mass in all.
nb::object top_p(Fields in, int) {
  const Tensor scores = in.tensor();
  const Rows rows(scores), ordered(in.tensor()), probabilities(in.tensor());
  const float mass = float(in.real());
  const Index least_kept = lesser(in.integer(), rows.width);
  for (const Rows& other : {ordered, probabilities}) require(other.count == rows.count && other.width == rows.width);
  require(mass >= 0 && least_kept > 0);
  return map_rows(scores, [&](Index row, float* out) {
    const float* values = ordered[row];
    Index place = lesser(std::upper_bound(values, values + rows.width, kRuledOut) - values, rows.width - least_kept);
    // torch's cumsum keeps a double, and rounds each result.
    for (double sum = 0; place < rows.width - least_kept && float(sum += probabilities[row][place]) <= mass;) ++place;
    const bool parts_equals = place > 0 && values[place] == values[place - 1] && values[place] != kRuledOut;
    if (parts_equals) rule_out_as_sorted(rows[row], rows.width, place, out);
    else keep_from(values[place], rows[row], rows.width, out);
  });
}

}  // namespace offroad::sampling
