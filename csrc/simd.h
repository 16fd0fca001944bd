// The vector layer, compiled once for each instruction set. It uses no STL code.
#pragma once

#include <utility>

#include "types.h"

#if defined(OFFROAD_ISA_AVX512) || defined(OFFROAD_ISA_AVX2)
#include <immintrin.h>
#elif defined(OFFROAD_ISA_NEON)
#include <arm_neon.h>
#endif

#define INLINE static inline __attribute__((always_inline))
#ifdef __SANITIZE_ADDRESS__
#define UNROLL  // every copy would get its own checks, which doubles the time of the build
#else
#define UNROLL _Pragma("GCC unroll 32")
#endif

namespace offroad::OFFROAD_ISA {

#if defined(OFFROAD_ISA_AVX512) || defined(OFFROAD_ISA_WIDE)
constexpr int kLanes = 16, kRegisters = 32;
#elif defined(OFFROAD_ISA_AVX2)
constexpr int kLanes = 8, kRegisters = 16;
#elif defined(OFFROAD_ISA_NEON)
constexpr int kLanes = 4, kRegisters = 32;
#else
constexpr int kLanes = 4, kRegisters = 16;
#endif

typedef float Vec __attribute__((vector_size(kLanes * 4)));
typedef int32_t IVec __attribute__((vector_size(kLanes * 4)));
typedef uint32_t UVec __attribute__((vector_size(kLanes * 4)));

constexpr float kInfinity = __builtin_inff();
constexpr float kLog2e = 1.4426950408889634f, kLn2 = 0.6931471805599453f;

template <class T>
INLINE T read(const void* from) {
  T value;
  __builtin_memcpy(&value, from, sizeof value);
  return value;
}

template <class T>
INLINE void write(void* to, T value) {
  __builtin_memcpy(to, &value, sizeof value);
}

// For a vector with several uses. GCC would load it again for each, and loads, not products, would set the pace.
template <class T>
INLINE T held(T vector) {
#ifdef OFFROAD_ISA_AVX512
  asm("" : "+v"(vector));
#endif
  return vector;
}

INLINE Vec load(const float* from) { return read<Vec>(from); }
INLINE void store(float* to, Vec value) { write(to, value); }
INLINE Vec splat(float x) { return x - Vec{}; }  // subtracting zero folds away; adding does not
INLINE Vec to_float(IVec x) { return __builtin_convertvector(x, Vec); }
INLINE Vec abs(Vec x) { return (Vec)((UVec)x & 0x7fffffffu); }

INLINE Vec select(IVec mask, Vec yes, Vec no) { return mask ? yes : no; }
INLINE UVec select(IVec mask, UVec yes, UVec no) { return mask ? yes : no; }

// A NaN in `b` is kept.
INLINE Vec max(Vec a, Vec b) {
#if defined(OFFROAD_ISA_AVX512)
  return _mm512_maskz_max_ps(0xffff, a, b);
#elif defined(OFFROAD_ISA_AVX2)
  return _mm256_max_ps(a, b);
#elif defined(OFFROAD_ISA_NEON)
  return vmaxq_f32(a, b);
#else
  return select(a > b, a, b);
#endif
}

// Lane i of the result is lane Pick::from(i) of a and b laid end to end.
template <class Pick, int... Lane>
INLINE Vec shuffle(Vec a, Vec b, std::integer_sequence<int, Lane...>) {
#ifdef __clang__
  return __builtin_shufflevector(a, b, Pick::from(Lane)...);
#else
  return __builtin_shuffle(a, b, IVec{std::integral_constant<int, Pick::from(Lane)>::value...});
#endif
}

template <class Pick>
INLINE Vec shuffle(Vec a, Vec b) {
  return shuffle<Pick>(a, b, std::make_integer_sequence<int, kLanes>{});
}

template <int Parity>
struct Alternate {  // every other lane
  static constexpr int from(int i) { return 2 * i + Parity; }
};
template <int Half>
struct Interleave {  // undoes Alternate
  static constexpr int from(int i) { return Half * kLanes / 2 + i / 2 + (i % 2) * kLanes; }
};
template <int Parity>
struct AlternateInQuads {  // every other lane within each group of four: one instruction everywhere
  static constexpr int from(int i) { return i / 4 * 4 + (i % 2) * 2 + Parity + (i % 4 / 2) * kLanes; }
};
template <int Parity>
struct AlternateQuads {  // every other group of four
  static constexpr int from(int i) { return (i / 4 * 2 + Parity) * 4 + i % 4; }
};
template <int Distance>
struct Swap {
  static constexpr int from(int i) { return i ^ Distance; }
};

// One stage of a butterfly: Span is 1 in the first stage and doubles in each.
template <int Span, int Parity>
INLINE Vec butterfly(Vec a, Vec b) {
  if constexpr (Span < 4) return shuffle<AlternateInQuads<Parity>>(a, b);
  else return shuffle<AlternateQuads<Parity>>(a, b);
}

// Lane i of the result is the sum of all lanes of x[i], for kLanes vectors.
template <int Count = kLanes>
INLINE Vec sum_each(const Vec* x) {
  if constexpr (Count == 1) {
    return x[0];
  } else {
    const Vec a = sum_each<Count / 2>(x), b = sum_each<Count / 2>(x + Count / 2);
    return butterfly<Count / 2, 0>(a, b) + butterfly<Count / 2, 1>(a, b);
  }
}

template <int Span = 1>
INLINE void transpose(Vec (&x)[kLanes]) {
  if constexpr (Span < kLanes) {
    Vec next[kLanes];
    UNROLL for (int i = 0; i < kLanes / 2; ++i) {
      next[i] = butterfly<Span, 0>(x[2 * i], x[2 * i + 1]);
      next[i + kLanes / 2] = butterfly<Span, 1>(x[2 * i], x[2 * i + 1]);
    }
    UNROLL for (int i = 0; i < kLanes; ++i) x[i] = next[i];
    transpose<Span * 2>(x);
  }
}

// Transposes a kLanes x kLanes block; strides are in floats.
INLINE void transpose(const float* from, Index from_stride, float* to, Index to_stride) {
  Vec block[kLanes];
  UNROLL for (int i = 0; i < kLanes; ++i) block[i] = load(from + i * from_stride);
  transpose(block);
  UNROLL for (int i = 0; i < kLanes; ++i) store(to + i * to_stride, block[i]);
}

// Each lane gets the maximum, or the sum, of the lanes congruent to it modulo Period.
template <int Period = 1>
INLINE Vec fold_max(Vec x) {
  if constexpr (Period == kLanes) return x;
  else return fold_max<Period * 2>(max(x, shuffle<Swap<Period>>(x, x)));
}

template <int Period = 1>
INLINE Vec fold_sum(Vec x) {
  if constexpr (Period == kLanes) return x;
  else return fold_sum<Period * 2>(x + shuffle<Swap<Period>>(x, x));
}

// 2^x for x up to 128, to a relative error of 2e-7. Exactly 1 at 0, 0 from -127 down, infinite past 127.5. Keeps NaN.
// Each step waits for the last, so several vectors go through it side by side.
template <int N>
INLINE void exp2_each(Vec (&x)[N]) {
  constexpr float kRound = 12582912.0f + 127.0f;  // leaves the biased exponent in the low bits
  constexpr float kSeries[] = {0.00967151281f, 0.0555073374f, 0.240222421f, 0.693146978f, 1.0f};
  Vec rounded[N], p[N];
  UNROLL for (int i = 0; i < N; ++i) x[i] = max(splat(-127.0f), x[i]), rounded[i] = x[i] + kRound;
  UNROLL for (int i = 0; i < N; ++i) x[i] -= rounded[i] - kRound, p[i] = splat(0.00132647272f);
  UNROLL for (int term = 0; term < 5; ++term)
    UNROLL for (int i = 0; i < N; ++i) p[i] = p[i] * x[i] + kSeries[term];
  UNROLL for (int i = 0; i < N; ++i) x[i] = p[i] * (Vec)((UVec)rounded[i] << 23);
}

INLINE Vec exp2(Vec x) {
  Vec one[] = {x};
  exp2_each(one);
  return one[0];
}

INLINE float exp2(float x) { return exp2(splat(x))[0]; }

INLINE Vec tanh(Vec x) {
  const Vec size = abs(x), square = x * x;
  const Vec e = exp2(size * (-2.0f * kLog2e));
  const Vec far = (Vec)((UVec)((1.0f - e) / (1.0f + e)) | ((UVec)x & 0x80000000u));
  // Near zero that form cancels, so use the Taylor series.
  const Vec series =
      (((-1382.0f / 155925 * square + 62.0f / 2835) * square - 17.0f / 315) * square + 2.0f / 15) * square -
      1.0f / 3;
  return select(size < 0.35f, x + x * square * series, far);
}

INLINE Vec sigmoid(Vec x) {
  const Vec e = exp2(abs(x) * -kLog2e);
  return select(x >= 0.0f, splat(1.0f), e) / (1.0f + e);
}

template <int N>
INLINE void silu_each(Vec (&x)[N]) {
  Vec e[N];
  UNROLL for (int i = 0; i < N; ++i) e[i] = max(splat(-128 * kLn2), x[i]) * -kLog2e;
  exp2_each(e);
  UNROLL for (int i = 0; i < N; ++i) x[i] /= 1.0f + e[i];
}

// Both rows are padded with zeros to a whole vector.
INLINE float dot(const float* a, const float* b, Index count) {
  Vec sum{};
  for (Index i = 0; i < count; i += kLanes) sum += load(a + i) * load(b + i);
  return fold_sum(sum)[0];
}

// Hands out aligned pieces of a thread's scratch memory. With a null base it only measures.
struct Arena {
  char* base;
  size_t used = 0;

  template <class T = float>
  T* take(Index count) {
    T* piece = base ? reinterpret_cast<T*>(base + used) : nullptr;
    used += round_up(count * sizeof(T), 64);
    return piece;
  }
};

}  // namespace offroad::OFFROAD_ISA
