// What threads do together: barriers, shuffles, votes and atomics.
#pragma once

constexpr int warpSize = 32;

namespace offroad {

inline uint3 threadIdx() { return {coordinate(0), coordinate(1), coordinate(2)}; }
inline uint3 blockIdx() { return {coordinate(4), coordinate(5), coordinate(6)}; }
inline dim3 blockDim() { return {coordinate(8), coordinate(9), coordinate(10)}; }
inline dim3 gridDim() { return {coordinate(12), coordinate(13), coordinate(14)}; }
inline unsigned lane() { return thread_rank() % 32; }

template <class T, class Declaration, int index = 0>
inline T& shared() {
  static char key;
  return *static_cast<T*>(static_shared(&key, sizeof(T)));
}

struct Scope {
  [[gnu::always_inline]] constexpr explicit Scope(unsigned id) {
    if (!__builtin_is_constant_evaluated() && __builtin_expect(in_lockstep(), 0)) enter(id);
  }
  [[gnu::always_inline]] constexpr ~Scope() {
    if (!__builtin_is_constant_evaluated() && __builtin_expect(in_lockstep(), 0)) leave();
  }
};
[[gnu::always_inline]] constexpr void at(unsigned statement) {
  if (!__builtin_is_constant_evaluated() && __builtin_expect(in_lockstep(), 0)) reach(statement);
}

template <class T>
inline T from_lane(unsigned mask, T value, unsigned source) {
  uint64_t words[(sizeof(T) + 7) / 8] = {};
  __builtin_memcpy(words, (const void*)&value, sizeof(T));
  for (uint64_t& word : words) word = meet(Meeting::shuffle, mask, word, source);
  __builtin_memcpy((void*)&value, words, sizeof(T));
  return value;
}

template <class T, class Combine>
inline T over_lanes(unsigned mask, T value, Combine combine) {
  mask = meet(Meeting::ballot, mask, 1, 0);
  T total = from_lane(mask, value, __builtin_ctz(mask));
  for (unsigned rest = mask & (mask - 1); rest; rest &= rest - 1) total = combine(total, from_lane(mask, value, __builtin_ctz(rest)));
  return total;
}

// Returns the old value.
template <class T, class Change>
inline T update(T* address, Change change) {
  T old;
  auto apply = [](void* value, const void* how) __attribute__((flatten)) {
    *static_cast<T*>(value) = (*static_cast<const Change*>(how))(*static_cast<T*>(value));
  };
  atomically(address, sizeof(T), &old, apply, &change);
  return old;
}

// nvcc evaluates a call's arguments from the left, and g++ on x86-64 does so only between braces.
template <class... Arguments>
struct FromTheLeft {
  std::tuple<Arguments&&...> all;
  constexpr FromTheLeft(Arguments&&... given) : all(std::forward<Arguments>(given)...) {}
};
template <class... Arguments>
FromTheLeft(Arguments&&...) -> FromTheLeft<Arguments...>;
template <class Function, class... Arguments>
constexpr decltype(auto) call(Function function, FromTheLeft<Arguments...>&& given) { return std::apply(function, std::move(given.all)); }

template <class T>
using Just = std::type_identity_t<T>;

}  // namespace offroad

inline void __syncthreads() { offroad::barrier(false); }
inline int __syncthreads_count(int vote) { return offroad::barrier(vote).yes; }
inline int __syncthreads_or(int vote) { return offroad::barrier(vote).yes != 0; }
inline int __syncthreads_and(int vote) { return offroad::barrier(!vote).yes == 0; }
inline void __threadfence() { asm volatile("" ::: "memory"); }
inline void __threadfence_block() { __threadfence(); }
inline void __threadfence_system() { __threadfence(); }
inline void __nanosleep(unsigned) { __threadfence(); }
[[noreturn]] inline void __trap() { offroad::fail("it called __trap()"); }

inline unsigned __activemask() { return offroad::active_lanes(); }
inline unsigned __ballot_sync(unsigned mask, int vote) { return offroad::meet(offroad::Meeting::ballot, mask, vote != 0, 0); }
inline int __any_sync(unsigned mask, int vote) { return __ballot_sync(mask, vote) != 0; }
inline int __all_sync(unsigned mask, int vote) { return __ballot_sync(mask, !vote) == 0; }
inline void __syncwarp(unsigned mask = ~0u) { __ballot_sync(mask, 0); }
inline unsigned __ballot(int vote) { return __ballot_sync(__activemask(), vote); }
inline int __any(int vote) { return __any_sync(__activemask(), vote); }
inline int __all(int vote) { return __all_sync(__activemask(), vote); }
template <class T>
inline unsigned __match_any_sync(unsigned mask, T value) {
  uint64_t word = 0;
  __builtin_memcpy(&word, &value, sizeof(T));
  return offroad::meet(offroad::Meeting::match, mask, word, 0);
}
template <class T>
inline unsigned __match_all_sync(unsigned mask, T value, int* agree) {
  unsigned same = __match_any_sync(mask, value);
  return (*agree = same == __ballot_sync(mask, 1)) ? mask : 0;
}

// `first` is the first lane of this one's segment.
#define OFFROAD_SHUFFLE(name, source)                                                          \
  template <class T> inline T name##_sync(unsigned mask, T value, unsigned by, int width = 32) { \
    unsigned lane = offroad::lane(), first = lane & -width, end = first + width;               \
    by %= 32;                                                                                  \
    return offroad::from_lane(mask, value, source);                                            \
  }                                                                                            \
  template <class T> inline T name(T value, unsigned by, int width = 32) { return name##_sync(__activemask(), value, by, width); }
OFFROAD_SHUFFLE(__shfl, first + (by & (width - 1)))
OFFROAD_SHUFFLE(__shfl_up, lane >= first + by ? lane - by : lane)
OFFROAD_SHUFFLE(__shfl_down, lane + by < end ? lane + by : lane)
OFFROAD_SHUFFLE(__shfl_xor, (lane ^ by) < end ? lane ^ by : lane)

#define OFFROAD_REDUCTION(name, result)                                             \
  template <class T> inline T __reduce_##name##_sync(unsigned mask, T value) {      \
    return offroad::over_lanes(mask, value, [](T a, T b) -> T { return result; });  \
  }
OFFROAD_REDUCTION(add, a + b) OFFROAD_REDUCTION(min, offroad::min(a, b)) OFFROAD_REDUCTION(max, offroad::max(a, b))
OFFROAD_REDUCTION(and, a & b) OFFROAD_REDUCTION(or, a | b) OFFROAD_REDUCTION(xor, a ^ b)

// Templates, so that a program's own overloads for other types win. Those for words win over a program's template.
#define OFFROAD_ATOMIC_NAMED(name, result)                                     \
  template <class T, class = void> inline T name(T* address, offroad::Just<T> value) { \
    return offroad::update(address, [value](T old) -> T { return result; });   \
  }
#define OFFROAD_ATOMIC_OF(T, name) inline T name(T* address, T value) { return name<T>(address, value); }
#define OFFROAD_ATOMIC(name, result) \
  OFFROAD_ATOMIC_NAMED(name, result) OFFROAD_ATOMIC_NAMED(name##_block, result) OFFROAD_ATOMIC_NAMED(name##_system, result) \
  OFFROAD_ATOMIC_OF(int, name) OFFROAD_ATOMIC_OF(unsigned, name)
OFFROAD_ATOMIC(atomicAdd, old + value)
OFFROAD_ATOMIC(atomicSub, old - value)
OFFROAD_ATOMIC(atomicExch, value)
OFFROAD_ATOMIC(atomicMin, value < old ? value : old)
OFFROAD_ATOMIC(atomicMax, value > old ? value : old)
OFFROAD_ATOMIC(atomicInc, old >= value ? 0 : old + 1)
OFFROAD_ATOMIC(atomicDec, old == 0 || old > value ? value : old - 1)
OFFROAD_ATOMIC(atomicAnd, old & value)
OFFROAD_ATOMIC(atomicOr, old | value)
OFFROAD_ATOMIC(atomicXor, old ^ value)
OFFROAD_ATOMIC_OF(float, atomicAdd) OFFROAD_ATOMIC_OF(float, atomicExch)
template <class T>
inline T atomicCAS(T* address, offroad::Just<T> expected, offroad::Just<T> value) {
  return offroad::update(address, [=](T old) { return old == expected ? value : old; });
}

#define OFFROAD_LOAD(name) template <class T> inline T name(const T* address) { return *address; }
#define OFFROAD_STORE(name) template <class T> inline void name(T* address, offroad::Just<T> value) { *address = value; }
OFFROAD_LOAD(__ldg) OFFROAD_LOAD(__ldca) OFFROAD_LOAD(__ldcg) OFFROAD_LOAD(__ldcs) OFFROAD_LOAD(__ldlu) OFFROAD_LOAD(__ldcv)
OFFROAD_STORE(__stcg) OFFROAD_STORE(__stcs) OFFROAD_STORE(__stwb) OFFROAD_STORE(__stwt)
