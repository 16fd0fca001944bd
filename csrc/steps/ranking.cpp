// The places of a row's items in order. It is compiled once, since it uses the standard library's templates.
#include <algorithm>
#include <cstring>
#include <vector>

#include "steps/problem.h"

namespace offroad::steps {
namespace {

template <class T>
void rank_as(const Loop& loop, char* places, const char* keys) {
  const Index place_step = loop.operands[0].stride[kAxes - 1], key_step = loop.operands[1].stride[kAxes - 1];
  struct Item {
    T key;
    Index place;
  };
  std::vector<Item> items(loop.shape[kAxes - 1]);
  for (Index i = 0; i < Index(items.size()); ++i) {
    std::memcpy(&items[i].key, keys + i * key_step, sizeof(T));
    items[i].place = i;
  }
  const auto is_less = [](T a, T b) { return a < b || (a == a && b != b); };  // NaN is the largest
  const auto precedes = [&](const Item& a, const Item& b) { return loop.step > 0 ? is_less(a.key, b.key) : is_less(b.key, a.key); };
  const auto first = items.begin(), end = first + loop.depth;
  // Which of two equal items comes first depends on the algorithm, so these are the ones that torch chooses.
  if (loop.kind == Kind::argsort) {
    std::sort(first, end, precedes);
  } else if (loop.kind == Kind::stable_argsort) {
    std::stable_sort(first, end, precedes);
  } else if (64 * loop.depth <= Index(items.size())) {
    std::partial_sort(first, end, items.end(), precedes);
  } else {
    std::nth_element(first, end - 1, items.end(), precedes);
    if (loop.kind == Kind::topk) std::sort(first, end - 1, precedes);
  }
  for (Index i = 0; i < loop.depth; ++i) std::memcpy(places + i * place_step, &items[i].place, sizeof(Index));
}

}  // namespace

void rank(const Loop& loop, char* places, char* keys) {
  (loop.in_floats ? rank_as<float> : rank_as<Index>)(loop, places, keys);
}

}  // namespace offroad::steps
