// cub's operators, and its algorithms over a whole array. Those run as plain host loops.
#pragma once
#include <iterator>
#include <vector>

namespace cub {

template <class K, class V>
struct KeyValuePair {
  using Key = K;
  using Value = V;
  K key;
  V value;
};
struct Sum { template <class A, class B> auto operator()(const A& a, const B& b) const { return a + b; } };
struct Max { template <class T> T operator()(const T& a, const T& b) const { return b > a ? b : a; } };
struct Min { template <class T> T operator()(const T& a, const T& b) const { return b < a ? b : a; } };
struct ArgMax {
  template <class T> T operator()(const T& a, const T& b) const { return b.value > a.value || (b.value == a.value && b.key < a.key) ? b : a; }
};
struct ArgMin {
  template <class T> T operator()(const T& a, const T& b) const { return b.value < a.value || (b.value == a.value && b.key < a.key) ? b : a; }
};

template <class T, int N, class Op>
T folded(T (&items)[N], Op op) {
  T total = items[0];
  for (int i = 1; i < N; ++i) total = op(total, items[i]);
  return total;
}

template <class T>
struct DoubleBuffer {
  T* d_buffers[2] = {};
  int selector = 0;
  DoubleBuffer() = default;
  DoubleBuffer(T* current, T* alternate) : d_buffers{current, alternate} {}
  T* Current() { return d_buffers[selector]; }
  T* Alternate() { return d_buffers[selector ^ 1]; }
};

// A call without storage only asks how much it needs.
template <class Work>
cudaError_t unless_sizing(void* storage, size_t& bytes, Work work) { return storage ? work() : void(bytes = 1), cudaSuccess; }

// Floats and halves are summed as doubles, since one long chain would round more than a GPU's tree.
template <class T>
using Wide = std::conditional_t<std::is_same_v<T, float> || (sizeof(T) == 2 && std::is_class_v<T> && std::is_convertible_v<T, float>), double, T>;
template <class Iterator>
using Item = std::iter_value_t<Iterator>;

struct DeviceScan {
  template <class In, class Out, class Op>
  static cudaError_t InclusiveScan(void* storage, size_t& bytes, In in, Out out, Op op, int64_t count, cudaStream_t = nullptr) {
    return unless_sizing(storage, bytes, [&] {
      using Result = std::decay_t<decltype(op(*in, *in))>;  // a sum of bytes is an int
      std::conditional_t<std::is_same_v<Op, Sum>, Wide<Result>, Result> total{};
      for (int64_t i = 0; i < count; ++i) out[i] = total = i ? decltype(total)(op(total, in[i])) : decltype(total)(in[i]);
    });
  }
  template <class In, class Out, class Op, class T>
  static cudaError_t ExclusiveScan(void* storage, size_t& bytes, In in, Out out, Op op, T first, int64_t count, cudaStream_t = nullptr) {
    return unless_sizing(storage, bytes, [&] {
      std::decay_t<decltype(op(first, *in))> total = first;
      for (int64_t i = 0; i < count; ++i) out[i] = std::exchange(total, op(total, in[i]));
    });
  }
  template <class In, class Out>
  static cudaError_t InclusiveSum(void* storage, size_t& bytes, In in, Out out, int64_t count, cudaStream_t = nullptr) {
    return InclusiveScan(storage, bytes, in, out, Sum(), count);
  }
  template <class In, class Out>
  static cudaError_t ExclusiveSum(void* storage, size_t& bytes, In in, Out out, int64_t count, cudaStream_t = nullptr) {
    return ExclusiveScan(storage, bytes, in, out, Sum(), Wide<Item<In>>{}, count);
  }
};

struct DeviceReduce {
  template <class In, class Out, class Op, class T>
  static cudaError_t Reduce(void* storage, size_t& bytes, In in, Out out, int64_t count, Op op, T first, cudaStream_t = nullptr) {
    return unless_sizing(storage, bytes, [&] {
      std::decay_t<decltype(op(first, *in))> total = first;
      for (int64_t i = 0; i < count; ++i) total = op(total, in[i]);
      *out = total;
    });
  }
  template <class In, class Out>
  static cudaError_t Sum(void* storage, size_t& bytes, In in, Out out, int64_t count, cudaStream_t = nullptr) {
    return Reduce(storage, bytes, in, out, count, cub::Sum(), Wide<Item<Out>>{});
  }
  template <class In, class Out>
  static cudaError_t Max(void* storage, size_t& bytes, In in, Out out, int64_t count, cudaStream_t = nullptr) {
    static_assert(std::numeric_limits<Item<In>>::is_specialized);
    return Reduce(storage, bytes, in, out, count, cub::Max(), std::numeric_limits<Item<In>>::lowest());
  }
  template <class In, class Out>
  static cudaError_t Min(void* storage, size_t& bytes, In in, Out out, int64_t count, cudaStream_t = nullptr) {
    static_assert(std::numeric_limits<Item<In>>::is_specialized);
    return Reduce(storage, bytes, in, out, count, cub::Min(), std::numeric_limits<Item<In>>::max());
  }
};

struct DeviceSelect {
  template <class In, class Flags, class Out, class Count>
  static cudaError_t Flagged(void* storage, size_t& bytes, In in, Flags flags, Out out, Count selected, int64_t count, cudaStream_t = nullptr) {
    return unless_sizing(storage, bytes, [&] {
      int64_t kept = 0;
      for (int64_t i = 0; i < count; ++i)
        if (flags[i]) out[kept++] = in[i];
      *selected = kept;
    });
  }
};

// A stable sort by a range of the keys' bits.
template <bool descending, class K, class V>
void sort_by_bits(const K* keys, K* sorted_keys, const V* values, V* sorted_values, int64_t count, int from_bit, int to_bit) {
  static_assert(std::is_arithmetic_v<K> && sizeof(K) <= 8);
  constexpr uint64_t sign = uint64_t(1) << (8 * sizeof(K) - 1);
  uint64_t range = to_bit > from_bit ? ~uint64_t(0) >> (64 - std::min(to_bit - from_bit, 64)) << from_bit : 0;
  std::vector<std::pair<uint64_t, int64_t>> order(count);
  for (int64_t i = 0; i < count; ++i) {
    uint64_t bits = 0;
    if (keys[i] != 0) memcpy(&bits, keys + i, sizeof(K));  // the two zeros are equal
    if (std::is_signed_v<K>) bits ^= std::is_floating_point_v<K> && bits & sign ? 2 * sign - 1 : sign;
    order[i] = {(descending ? ~bits : bits) & range, i};
  }
  std::sort(order.begin(), order.end());
  std::vector<K> old_keys(keys, keys + count);
  std::vector<V> old_values(values, values + count);
  for (int64_t i = 0; i < count; ++i) sorted_keys[i] = old_keys[order[i].second], sorted_values[i] = old_values[order[i].second];
}

#define OFFROAD_SORTS(suffix, descending)                                                                                  \
  template <class K, class V>                                                                                              \
  static cudaError_t SortPairs##suffix(void* storage, size_t& bytes, const K* keys, K* sorted_keys, const V* values,       \
                                       V* sorted_values, int64_t count, int from = 0, int to = 8 * sizeof(K), cudaStream_t = nullptr) { \
    return unless_sizing(storage, bytes, [&] { sort_by_bits<descending>(keys, sorted_keys, values, sorted_values, count, from, to); }); \
  }                                                                                                                        \
  template <class K, class V>                                                                                              \
  static cudaError_t SortPairs##suffix(void* storage, size_t& bytes, DoubleBuffer<K>& keys, DoubleBuffer<V>& values,       \
                                       int64_t count, int from = 0, int to = 8 * sizeof(K), cudaStream_t = nullptr) {      \
    return SortPairs##suffix(storage, bytes, keys.Current(), keys.Current(), values.Current(), values.Current(), count, from, to); \
  }                                                                                                                        \
  template <class K>                                                                                                       \
  static cudaError_t SortKeys##suffix(void* storage, size_t& bytes, const K* keys, K* sorted_keys, int64_t count,          \
                                      int from = 0, int to = 8 * sizeof(K), cudaStream_t = nullptr) {                      \
    return SortPairs##suffix(storage, bytes, keys, sorted_keys, keys, sorted_keys, count, from, to);                       \
  }
struct DeviceRadixSort {
  OFFROAD_SORTS(, false)
  OFFROAD_SORTS(Descending, true)
};

}  // namespace cub
