// Integer arithmetic, and how each weight format is unpacked inside the inner loop.
#pragma once

#include <type_traits>

#include "arithmetic.h"
#include "formats.h"
#include "linear/problem.h"

#if defined(OFFROAD_ISA_AVX512)
#define OFFROAD_VNNI(name, sum, a, b) asm(name " %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b))
#elif defined(OFFROAD_ISA_AVX2) && defined(OFFROAD_ASSEMBLES_AVX_VNNI)
#define OFFROAD_VNNI(name, sum, a, b) asm("%{vex%} " name " %2, %1, %0" : "+x"(sum) : "x"(a), "x"(b))
#endif

namespace offroad::OFFROAD_ISA {

using namespace linear;

typedef int16_t Shorts __attribute__((vector_size(kLanes * 4)));
typedef int8_t PairBytes __attribute__((vector_size(kLanes * 2)));

// x as 16-bit integers, with a scale for each span. That is finer than bf16 or fp16, and has twice the
// products an instruction. A lane sums 64 products, which with int4 reach 8 * 127 * 32767 and just fit.
#if defined(OFFROAD_ISA_AVX512) || defined(OFFROAD_ISA_AVX2)
constexpr bool kHasShortMath = true;
#else
constexpr bool kHasShortMath = false;
#endif
#ifdef OFFROAD_VNNI
constexpr bool kHasVnni = true;
#else
constexpr bool kHasVnni = false;
#endif

template <bool Vnni>
struct ShortMath {
  using Operand = Shorts;
  using Sum = IVec;
  static constexpr Index kItems = 2 * kLanes, kSpan = 64 * kLanes;
  static constexpr bool kScaled = true;
  INLINE Operand broadcast(const float* step) { return (Shorts)(UVec{} + read<uint32_t>(step)); }
  INLINE Sum multiply_add(Sum sum, Operand a, Operand b) {
#ifdef OFFROAD_VNNI
    if constexpr (Vnni) OFFROAD_VNNI("vpdpwssd", sum, a, b);
#endif
#if defined(OFFROAD_ISA_AVX512)
    if constexpr (!Vnni) sum += (IVec)_mm512_madd_epi16((__m512i)a, (__m512i)b);
#elif defined(OFFROAD_ISA_AVX2)
    if constexpr (!Vnni) sum += (IVec)_mm256_madd_epi16((__m256i)a, (__m256i)b);
    asm("" : "+x"(sum));  // or GCC reorders the sums, and runs out of registers
#else
    for (int i = 0; i < 2 * kLanes; ++i) sum[i / 2] += a[i] * b[i];
#endif
    return sum;
  }
  INLINE Vec add_to(Vec total, Sum sum, float scale) { return total + to_float(sum) * scale; }
};

// Arm's dot products take bytes. A vector of x holds the high bytes of such 16-bit integers and then the low
// ones, and meets its weights twice over.
#if OFFROAD_BYTE_MATH || defined(OFFROAD_ISA_WIDE)
constexpr bool kHasByteMath = true;
#else
constexpr bool kHasByteMath = false;
#endif

typedef int8_t Bytes __attribute__((vector_size(kLanes * 4)));

struct ByteMath {
  using Operand = Bytes;
  using Sum = IVec;
  static constexpr Index kItems = 2 * kLanes, kSpan = ShortMath<false>::kSpan;
  static constexpr bool kScaled = true;
  static constexpr float kLargest = 127 * 256 + 127;  // both bytes are signed
  INLINE Sum multiply_add(Sum sum, Operand a, Operand b) {
#if OFFROAD_BYTE_MATH
    asm(OFFROAD_ARM_DOTS "sdot %0.4s, %1.16b, %2.16b" : "+w"(sum) : "w"(a), "w"(b));
#else
    for (int i = 0; i < 4 * kLanes; ++i) sum[i / 4] += a[i] * b[i];
#endif
    return sum;
  }
  INLINE Vec add_to(Vec total, Sum sum, float scale) {
    Vec place;
    UNROLL for (int i = 0; i < kLanes; ++i) place[i] = i < kLanes / 2 ? 256 : 1;
    return total + to_float(sum) * (place * scale);
  }
  // In place, on one vector of 16-bit integers.
  INLINE void split(char* items) {
    const Shorts whole = read<Shorts>(items);
    write(items, __builtin_convertvector((whole + 128) >> 8, PairBytes));
    write(items + kItems, __builtin_convertvector(whole, PairBytes));
  }
};

INLINE void widen(const char* from, Shorts& to) {
#if defined(OFFROAD_ISA_AVX512)
  to = (Shorts)_mm512_maskz_cvtepi8_epi16(~0u, read<__m256i>(from));
#elif defined(OFFROAD_ISA_AVX2)
  to = (Shorts)_mm256_cvtepi8_epi16(read<__m128i>(from));
#else
  to = __builtin_convertvector(read<PairBytes>(from), Shorts);
#endif
}

// Floats take the even items and then the odd, as load_pair does with bf16.
INLINE void as_operands(Shorts items, Shorts (&to)[1]) { to[0] = items; }
INLINE void as_operands(Shorts items, Vec (&to)[2]) {
  to[0] = to_float((IVec)((UVec)items << 16) >> 16), to[1] = to_float((IVec)items >> 16);
}

// A format unpacks the 2 * kLanes weights from item k of a block, given the block's multipliers.
// kBits is a weight's share of the row.
template <class Format>
struct FloatWeights {
  static constexpr Index kBits = 8 * kSize<Format>;
  INLINE void unpack(const char* row, const char*, Index k, Vec (&to)[2]) {
    load_pair<Format>(row + k * kSize<Format>, to[0], to[1]);
  }
};

struct PairWeights {
  static constexpr Index kBits = 16;
  INLINE void unpack(const char* row, const char*, Index k, UVec (&to)[1]) { to[0] = read<UVec>(row + 2 * k); }
};

struct ByteWeights {
  static constexpr Index kBits = 8;
  INLINE void unpack(const char* row, const char*, Index k, Bytes (&to)[1]) {
#if defined(OFFROAD_ISA_NEON)
    to[0] = (Bytes)vdupq_n_u64(read<uint64_t>(row + k));
#else
    for (int i = 0; i < 4 * kLanes; ++i) to[0][i] = row[k + i % (2 * kLanes)];
#endif
  }
};

struct Int8Weights {
  static constexpr Index kBits = 8;
  template <class Operands>
  INLINE void unpack(const char* row, const char*, Index k, Operands& to) {
    Shorts items;
    widen(row + k, items);
    as_operands(items, to);
  }
};

INLINE Shorts times_multipliers(Shorts codes, const char* multipliers) {
  UVec shifts;
  UNROLL for (int i = 0; i < kLanes; ++i) shifts[i] = i % 4 * 4;
  return codes * (Shorts)((UVec{} + read<uint32_t>(multipliers)) >> shifts & 0x000f000fu);
}

struct GroupedInt8Weights {
  static constexpr Index kBits = 8;
  template <class Operands>
  INLINE void unpack(const char* row, const char* multipliers, Index k, Operands& to) {
    Shorts items;
    widen(row + k, items);
    as_operands(times_multipliers(items, multipliers), to);
  }
};

struct Int6Weights {
  static constexpr Index kBits = 6;

  // Of the codes from 32 + k on, in bits 2 to 5 and with their sign. The lowest two bits are junk.
  INLINE Shorts upper_bits(const char* block, Index k) {
    Shorts bytes, places;
#if defined(OFFROAD_ISA_AVX512)
    bytes = (Shorts)_mm512_maskz_cvtepi8_epi16(~0u, _mm256_broadcastsi128_si256(read<__m128i>(block + 32)));
#else
    if constexpr (kLanes <= 8) widen(block + 32 + k % 16, bytes);
    else UNROLL for (int i = 0; i < 2 * kLanes; ++i) bytes[i] = block[32 + i % 16];
#endif
    typedef uint16_t Bits __attribute__((vector_size(sizeof(Shorts))));
    UNROLL for (int i = 0; i < 2 * kLanes; ++i) places[i] = k + i < 16 ? 12 : 8;
    return (Shorts)((Bits)bytes << (Bits)places) >> 10;
  }

  template <class Operands>
  INLINE void unpack(const char* block, const char* multipliers, Index k, Operands& to) {
    Shorts bytes;
    widen(block + k % 32, bytes);
    as_operands(times_multipliers(k < 32 ? bytes >> 2 : (upper_bits(block, k - 32) & int16_t(~3)) | (bytes & 3), multipliers), to);
  }
};

// Lane i takes the multiplier of group `first` + i of a bundle, going round.
INLINE IVec load_multipliers(const char* bundle, Index first) {
#if defined(OFFROAD_ISA_AVX512)
  return (IVec)_mm512_maskz_cvtepi16_epi32(0xffff, _mm256_broadcastsi128_si256(read<__m128i>(bundle + 2 * first)));
#elif defined(OFFROAD_ISA_AVX2)
  return (IVec)_mm256_cvtepi16_epi32(read<__m128i>(bundle + 2 * first));
#elif defined(OFFROAD_ISA_NEON)
  return vmovl_s16(read<int16x4_t>(bundle + 2 * first));
#else
  IVec lanes;
  UNROLL for (int i = 0; i < kLanes; ++i) lanes[i] = read<int16_t>(bundle + 2 * ((first + i) % kGroups));
  return lanes;
#endif
}

// A block has one word of each group. As floats, its items come in the order [code][group]. As 16-bit integers, codes
// c and c + 4 of a word are neighbours.
struct Int4Weights {
  static constexpr Index kBits = 4;

  INLINE UVec load_words(const char* from) {
    if constexpr (kLanes <= kGroups) return read<UVec>(from);
#if defined(OFFROAD_ISA_AVX512)
    return (UVec)_mm512_maskz_broadcast_i64x4(0xff, read<__m256i>(from));
#else
    UVec lanes;
    UNROLL for (int i = 0; i < kLanes; ++i) lanes[i] = read<uint32_t>(from + 4 * (i % kGroups));
    return lanes;
#endif
  }

  INLINE void unpack(const char* block, const char* multipliers, Index k, Vec (&to)[2]) {
    UNROLL for (int part = 0; part < 2; ++part) {
      const Index item = k + part * kLanes, group = item % kGroups;
      UVec to_top;
      UNROLL for (int i = 0; i < kLanes; ++i) to_top[i] = 28 - 4 * ((item + i) / kGroups);
      const UVec codes = (load_words(block + 4 * group) ^ 0x88888888u) << to_top;
      to[part] = to_float((IVec)codes >> 28) * to_float(load_multipliers(multipliers, group));
    }
  }

  INLINE void unpack(const char* block, const char* multipliers, Index k, Shorts (&to)[1]) {
    const Index pair = k / 2, group = pair % kGroups;
    UVec shifts;
    UNROLL for (int i = 0; i < kLanes; ++i) shifts[i] = 4 * ((pair + i) / kGroups);
    const UVec factors = (UVec)load_multipliers(multipliers, group);
    to[0] = ((Shorts)(load_words(block + 4 * group) >> shifts & 0x000f000fu) - 8) * (Shorts)((factors & 0xffffu) | factors << 16);
  }
};

template <class Format>
constexpr bool kHasMultipliers = Format::kBits < 8 || std::is_same_v<Format, GroupedInt8Weights>;

// The bytes of a row's multipliers that lie before those of a block.
template <class Format>
constexpr Index multipliers_before(Index item) {
  return Format::kBits == 4 ? item / kBundle * kGroups * 2 : item / kBlock * 4;
}

template <class Use>
INLINE void with_weights(Weights format, Use use) {
  switch (format) {
    case Weights::f32: return use(FloatWeights<F32>{});
    case Weights::bf16: return use(FloatWeights<BF16>{});
    case Weights::f16: return use(FloatWeights<F16>{});
    case Weights::int8: return use(Int8Weights{});
    case Weights::grouped_int8: return use(GroupedInt8Weights{});
    case Weights::int6: return use(Int6Weights{});
    case Weights::int4: return use(Int4Weights{});
  }
}

}  // namespace offroad::OFFROAD_ISA
