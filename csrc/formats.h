// Storage formats: conversion of vectors and strided rows to and from fp32.
#pragma once

#include "simd.h"

namespace offroad::OFFROAD_ISA {

typedef uint16_t HalfBits __attribute__((vector_size(kLanes * 2)));
typedef uint8_t ByteBits __attribute__((vector_size(kLanes)));

struct F32 {
  using Bits = uint32_t;
  INLINE Vec load(const char* from) { return read<Vec>(from); }
  INLINE void store(char* to, Vec x) { write(to, x); }
};

struct BF16 {
  using Bits = uint16_t;
  INLINE Vec load(const char* from) {
#if defined(OFFROAD_ISA_AVX512)
    return (Vec)((UVec)_mm512_maskz_cvtepu16_epi32(0xffff, read<__m256i>(from)) << 16);
#elif defined(OFFROAD_ISA_AVX2)
    return (Vec)((UVec)_mm256_cvtepu16_epi32(read<__m128i>(from)) << 16);
#elif defined(OFFROAD_ISA_NEON)
    return (Vec)vshll_n_u16(read<uint16x4_t>(from), 16);
#else
    return (Vec)(__builtin_convertvector(read<HalfBits>(from), UVec) << 16);
#endif
  }
  // The result in the high half of each lane, rounded to nearest even.
  INLINE UVec round(Vec x) {
    const UVec bits = (UVec)x;
    return select(x == x, bits + 0x7fffu + ((bits >> 16) & 1u), UVec{} + 0x7fc00000u);
  }
  INLINE void store(char* to, Vec x) {
    const UVec bits = round(x) >> 16;
#if defined(OFFROAD_ISA_AVX2)
    write(to, _mm_packus_epi32(_mm256_castsi256_si128((__m256i)bits), _mm256_extracti128_si256((__m256i)bits, 1)));
#else
    write(to, __builtin_convertvector(bits, HalfBits));
#endif
  }
};

// Small floats in software. No step forms an fp32 denormal, since the kernels flush those.
template <int Exponent, int Mantissa>
struct Minifloat {
  static constexpr int kBias = (1 << (Exponent - 1)) - 1, kShift = 23 - Mantissa, kWidth = Exponent + Mantissa;
  static constexpr uint32_t kMagnitude = (1u << kWidth) - 1, kRebias = uint32_t(127 - kBias) << 23;
  static constexpr float kStep = 1.0f / float(1 << (kBias - 1 + Mantissa));  // between subnormals

  INLINE Vec widen_finite(UVec bits) {
    const UVec size = bits & kMagnitude;
    const UVec value = select((IVec)size < (1 << Mantissa), (UVec)(to_float((IVec)size) * kStep),
                              (size << kShift) + kRebias);
    return (Vec)(value | ((bits >> kWidth) << 31));
  }
  // Magnitudes past the code `largest` become it, and NaN becomes all ones.
  INLINE UVec narrow(Vec x, int32_t largest) {
    const Vec size = abs(x);
    const UVec bits = (UVec)size;
    const Vec anchor = splat(kStep * 8388608.0f);  // adding it rounds to a multiple of kStep
    const UVec normal = (bits - kRebias + ((1u << (kShift - 1)) - 1) + ((bits >> kShift) & 1u)) >> kShift;
    UVec code = select(size < kStep * (1 << Mantissa), (UVec)(size + anchor) - (UVec)anchor, normal);
    code = select((IVec)code > largest, UVec{} + uint32_t(largest), code);
    return select(x == x, code, UVec{} + kMagnitude) | (((UVec)x >> 31) << kWidth);
  }
};

struct F16 {
  using Bits = uint16_t;
  INLINE Vec load(const char* from) {
#if defined(OFFROAD_ISA_AVX512)
    return _mm512_maskz_cvtph_ps(0xffff, read<__m256i>(from));
#elif defined(OFFROAD_ISA_AVX2)
    return _mm256_cvtph_ps(read<__m128i>(from));
#elif defined(OFFROAD_ISA_NEON)
    return vcvt_f32_f16(read<float16x4_t>(from));
#else
    const UVec bits = __builtin_convertvector(read<HalfBits>(from), UVec);
    const UVec special = (UVec)((IVec)(bits & 0x7fffu) >= 0x7c00) & 0x7f800000u;
    return (Vec)((UVec)Minifloat<5, 10>::widen_finite(bits) | special);
#endif
  }
  INLINE void store(char* to, Vec x) {
#if defined(OFFROAD_ISA_AVX512)
    write(to, _mm512_maskz_cvtps_ph(0xffff, x, _MM_FROUND_TO_NEAREST_INT));
#elif defined(OFFROAD_ISA_AVX2)
    write(to, _mm256_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT));
#elif defined(OFFROAD_ISA_NEON)
    write(to, vcvt_f16_f32(x));
#else
    write(to, __builtin_convertvector(Minifloat<5, 10>::narrow(x, 0x7c00), HalfBits));
#endif
  }
};

struct F8 {  // e4m3fn: no infinity, so stores saturate
  using Bits = uint8_t;
  INLINE Vec load(const char* from) {
#if defined(OFFROAD_ISA_AVX2)
    const UVec bits = (UVec)_mm256_cvtepu8_epi32(_mm_cvtsi64_si128(read<int64_t>(from)));
#else
    const UVec bits = __builtin_convertvector(__builtin_convertvector(read<ByteBits>(from), HalfBits), UVec);
#endif
    return (Vec)((UVec)Minifloat<4, 3>::widen_finite(bits) | (UVec)((bits & 0x7fu) == 0x7fu));
  }
  INLINE void store(char* to, Vec x) { write(to, __builtin_convertvector(Minifloat<4, 3>::narrow(x, 0x7e), ByteBits)); }
};

template <class Format>
constexpr Index kSize = sizeof(typename Format::Bits);

// Loads 2 * kLanes items in the order that is cheapest: for bf16, the even ones and then the odd.
template <class Format>
constexpr bool kPairsAlternate = false;
template <>
constexpr bool kPairsAlternate<BF16> = true;

template <class Format>
INLINE void load_pair(const char* from, Vec& first, Vec& second) {
  if constexpr (kPairsAlternate<Format>) {
    const UVec bits = read<UVec>(from);
    first = (Vec)(bits << 16);
    second = (Vec)(bits & 0xffff0000u);
  } else {
    first = Format::load(from);
    second = Format::load(from + kLanes * kSize<Format>);
  }
}

template <class Format>
INLINE void store_pair(char* to, Vec first, Vec second) {
  if constexpr (kPairsAlternate<Format>) {
    write(to, (Format::round(first) >> 16) | (Format::round(second) & 0xffff0000u));
  } else {
    Format::store(to, first);
    Format::store(to + kLanes * kSize<Format>, second);
  }
}

// Reorders an fp32 row to match load_pair, or back. An odd last vector stays as it is.
template <template <int> class Order>
INLINE void reorder_pairs(float* row, Index count) {
  for (Index i = 0; i + 2 * kLanes <= count; i += 2 * kLanes) {
    const Vec a = load(row + i), b = load(row + i + kLanes);
    store(row + i, shuffle<Order<0>>(a, b));
    store(row + i + kLanes, shuffle<Order<1>>(a, b));
  }
}

// Calls `use` with the format that stores `dtype`.
template <class Use>
INLINE void with_format(DType dtype, Use use) {
  switch (dtype) {
    case DType::bf16: return use(BF16{});
    case DType::f16: return use(F16{});
    case DType::f8: return use(F8{});
    default: return use(F32{});
  }
}

// Reads `count` items `step` bytes apart, times `factor`, and zero-fills the last vector.
template <class Format>
static inline void load_row(const char* from, Index step, Index count, float* to, float factor) {
  using Bits = typename Format::Bits;
  Index i = 0;
  if (step == kSize<Format>)
    for (; i + kLanes <= count; i += kLanes) store(to + i, Format::load(from + i * step) * factor);
  for (; i < count; i += kLanes) {
    Bits items[kLanes] = {};
    for (Index j = 0; j < lesser(kLanes, count - i); ++j) items[j] = read<Bits>(from + (i + j) * step);
    store(to + i, Format::load(reinterpret_cast<char*>(items)) * factor);
  }
}

// Writes `count` items times `factor`. `from` must be readable up to a whole vector.
template <class Format>
static inline void store_row(char* to, Index step, Index count, const float* from, float factor) {
  Index i = 0;
  if (step == kSize<Format>)
    for (; i + kLanes <= count; i += kLanes) Format::store(to + i * step, load(from + i) * factor);
  for (; i < count; i += kLanes) {
    typename Format::Bits items[kLanes];
    Format::store(reinterpret_cast<char*>(items), load(from + i) * factor);
    for (Index j = 0; j < lesser(kLanes, count - i); ++j) write(to + (i + j) * step, items[j]);
  }
}

static inline void load_row(DType dtype, const char* from, Index step, Index count, float* to, float factor = 1) {
  with_format(dtype, [&](auto format) { load_row<decltype(format)>(from, step, count, to, factor); });
}

static inline void store_row(DType dtype, char* to, Index step, Index count, const float* from, float factor = 1) {
  with_format(dtype, [&](auto format) { store_row<decltype(format)>(to, step, count, from, factor); });
}

// Rounds a row to what `dtype` can hold, then multiplies it by `factor`.
static inline void round_row(DType dtype, float* row, Index count, float factor) {
  with_format(dtype, [&](auto format) {
    for (Index i = 0; i < count; i += kLanes) {
      char stored[sizeof(Vec)];
      format.store(stored, load(row + i));
      store(row + i, format.load(stored) * factor);
    }
  });
}

static inline void copy_row(DType dtype, char* to, Index to_step, const char* from, Index from_step, Index count) {
  const Index size = size_of(dtype);
  if (count > 0 && to_step == size && from_step == size) __builtin_memmove(to, from, count * size);
  else for (Index i = 0; i < count; ++i) __builtin_memmove(to + i * to_step, from + i * from_step, size);
}

static inline void fill_zero(float* row, Index count) {
  for (Index i = 0; i < count; i += kLanes) store(row + i, Vec{});
}

static inline float load_item(DType dtype, const char* item) {
  if (dtype == DType::f32) return read<float>(item);
  if (dtype == DType::bf16) {
    const uint32_t bits = uint32_t(read<uint16_t>(item)) << 16;
    return read<float>(&bits);
  }
  float value[kLanes];
  load_row(dtype, item, 0, 1, value);
  return value[0];
}

// One entry of a table, or `absent` if there is no table.
static inline float entry(const Matrix& table, Index row, Index column, float absent) {
  return table.data ? load_item(table.dtype, table.data + row * table.row + column * table.column) : absent;
}

INLINE void prefetch(const char* from, Index bytes) {
  for (Index i = 0; i < bytes; i += 64) __builtin_prefetch(from + i, 0, 2);
  asm volatile("");  // GCC drops calls to a function that only prefetches
}

INLINE void prefetch_line(const char* line, bool to_l2) {
  if (to_l2) __builtin_prefetch(line, 0, 2);
  else __builtin_prefetch(line);
}

// Intel's prefetcher stops at the end of a page. A few lines set it going in the next, best if asked for every 1 KB.
// On AMD's CPUs the same costs a third of a thread's bandwidth.
INLINE void open_next_page(const char* line) {
  prefetch(reinterpret_cast<const char*>((reinterpret_cast<uintptr_t>(line) | 4095) + 1), 6 * 64);
}

}  // namespace offroad::OFFROAD_ISA
