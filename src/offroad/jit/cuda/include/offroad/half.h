// __half, __nv_bfloat16 and their pairs. Each operation is done in float or double, and rounded once more.
#pragma once

namespace offroad {

constexpr float from_half(unsigned short bits) {
  unsigned sign = unsigned(bits & 0x8000) << 16, rest = bits & 0x7fff;
  if (rest >= 0x7c00) return bits_as<float>(sign | 0x7f800000 | rest << 13);
  float size = rest < 0x400 ? float(rest) * 0x1p-24f : bits_as<float>((rest << 13) + 0x38000000);
  return sign ? -size : size;
}
constexpr unsigned short to_half(float value) {
  unsigned bits = bits_as<unsigned>(value), sign = bits >> 16 & 0x8000, rest = bits & 0x7fffffff;
  if (rest > 0x7f800000) return 0x7fff;
  if (rest >= 0x477ff000) return sign | 0x7c00;
  if (rest < 0x38800000) return sign | (bits_as<unsigned>(bits_as<float>(rest) + 0.5f) - 0x3f000000);  // the sum rounds it
  return sign | (rest - 0x38000000 + 0xfff + (rest >> 13 & 1)) >> 13;
}
constexpr float from_bfloat16(unsigned short bits) { return bits_as<float>(unsigned(bits) << 16); }
constexpr unsigned short to_bfloat16(float value) {
  unsigned bits = bits_as<unsigned>(value);
  return value != value ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

// An inexact result gets an odd last bit, so that rounding it again is as rounding once.
constexpr float narrowed(double value) {
  float near = float(value);
  if (double(near) == value || value != value) return near;
  return bits_as<float>((bits_as<unsigned>(near) - (value > 0 ? near > value : near < value)) | 1);
}

template <class A, class B>
concept Same = std::is_same_v<A, B>;
template <class A, class B>
concept SameOrVolatile = std::is_same_v<std::remove_volatile_t<A>, B>;

}  // namespace offroad

// The operators are templates, so that a program which turns CUDA's off may define its own.
#define OFFROAD_ARITHMETIC(T, T2, sign, name)                                                                    \
  inline T __h##name(T a, T b) { return float(a) sign float(b); }                                                \
  inline T __h##name##_rn(T a, T b) { return __h##name(a, b); }                                                  \
  inline T2 __h##name##2(T2 a, T2 b) { return {__h##name(a.x, b.x), __h##name(a.y, b.y)}; }                      \
  inline T2 __h##name##2_rn(T2 a, T2 b) { return __h##name##2(a, b); }                                           \
  template <offroad::Same<T> A> inline A operator sign(A a, A b) { return __h##name(a, b); }                     \
  template <offroad::Same<T2> A> inline A operator sign(A a, A b) { return __h##name##2(a, b); }                 \
  template <offroad::SameOrVolatile<T> A> inline A& operator sign##=(A& a, std::remove_volatile_t<A> b) { return a.bits = T(float(a) sign float(b)).bits, a; } \
  template <offroad::Same<T2> A> inline A& operator sign##=(A& a, A b) { return a = __h##name##2(a, b); }
#define OFFROAD_COMPARISON(T, T2, sign, name)                                                  \
  inline bool __h##name(T a, T b) { return float(a) sign float(b) && !__hisnan(a) && !__hisnan(b); } \
  inline T2 __h##name##2(T2 a, T2 b) { return {T(__h##name(a.x, b.x)), T(__h##name(a.y, b.y))}; }    \
  inline bool __hb##name##2(T2 a, T2 b) { return __h##name(a.x, b.x) && __h##name(a.y, b.y); }
// Even `!=` must hold of both halves.
#define OFFROAD_BOTH(T2, sign) \
  template <offroad::Same<T2> A> inline bool operator sign(A a, A b) { return a.x sign b.x && a.y sign b.y; }
#define OFFROAD_FUNCTION(T, T2, name, value)       \
  inline T h##name(T given) {                      \
    float x = given;                               \
    return value;                                  \
  }                                                \
  inline T2 h2##name(T2 a) { return {h##name(a.x), h##name(a.y)}; }

#define OFFROAD_SMALL_FLOAT(T, T2, name, name2)                                                         \
  struct T##_raw { unsigned short x; };                                                                 \
  struct alignas(4) T2##_raw { unsigned short x, y; };                                                  \
  struct T {                                                                                            \
    unsigned short bits;                                                                                \
    T() = default;                                                                                      \
    constexpr T(T##_raw raw) : bits(raw.x) {}                                                           \
    constexpr T(float value) : bits(offroad::to_##name(value)) {}                                       \
    template <class N> requires std::is_arithmetic_v<N>                                                 \
    constexpr T(N value) : T(offroad::narrowed(value)) {}                                               \
    template <class Torchs, class = typename Torchs::from_bits_t>                                       \
    explicit T(const Torchs& value) : T(float(value)) {}                                                \
    template <offroad::Same<volatile T> V> T(V& other) : bits(other.bits) {}                            \
    template <offroad::Same<T> V> void operator=(V other) volatile { bits = other.bits; }               \
    constexpr operator float() const { return offroad::from_##name(bits); }                             \
    operator float() const volatile { return offroad::from_##name(bits); }                              \
    constexpr operator T##_raw() const { return {bits}; }                                               \
  };                                                                                                    \
  struct alignas(4) T2 {                                                                                \
    T x, y;                                                                                             \
    T2() = default;                                                                                     \
    constexpr T2(T x, T y) : x(x), y(y) {}                                                              \
    constexpr T2(T2##_raw raw) : x(T##_raw{raw.x}), y(T##_raw{raw.y}) {}                                \
    constexpr operator T2##_raw() const { return {x.bits, y.bits}; }                                    \
  };                                                                                                    \
  inline float __##name##2float(T x) { return x; }                                                      \
  inline T __float2##name(float x) { return x; }                                                        \
  inline T __float2##name##_rn(float x) { return x; }                                                   \
  inline T __float2##name##_rz(float x) { return T##_raw{(unsigned short)(T(x).bits - (fabsf(T(x)) > fabsf(x)))}; } \
  inline T __float2##name##_rd(float x) { return T##_raw{(unsigned short)(T(x).bits + (T(x) > x) * (x < 0 ? 1 : -1))}; } \
  inline T __float2##name##_ru(float x) { return T##_raw{(unsigned short)(T(x).bits + (T(x) < x) * (x < 0 ? -1 : 1))}; } \
  inline T __double2##name(double x) { return x; }                                                      \
  inline T __int2##name##_rn(int x) { return x; }                                                       \
  inline T __int2##name##_rz(int x) { return __float2##name##_rz(offroad::narrowed(x)); }               \
  inline T __uint2##name##_rn(unsigned x) { return x; }                                                 \
  inline T __short2##name##_rn(short x) { return x; }                                                   \
  inline T __ushort2##name##_rn(unsigned short x) { return x; }                                         \
  inline T __ll2##name##_rn(long long x) { return x; }                                                  \
  OFFROAD_ROUNDINGS(__##name##2int, T, int) OFFROAD_ROUNDINGS(__##name##2uint, T, unsigned)             \
  OFFROAD_ROUNDINGS(__##name##2short, T, short) OFFROAD_ROUNDINGS(__##name##2ll, T, long long)          \
  inline unsigned short __##name##_as_ushort(T x) { return x.bits; }                                    \
  inline short __##name##_as_short(T x) { return x.bits; }                                              \
  inline T __ushort_as_##name(unsigned short x) { return T##_raw{x}; }                                  \
  inline T __short_as_##name(short x) { return __ushort_as_##name(x); }                                 \
  inline T2 make_##name2(T x, T y) { return {x, y}; }                                                   \
  inline T2 __halves2##name2(T x, T y) { return {x, y}; }                                               \
  inline T2 __##name##2##name2(T x) { return {x, x}; }                                                  \
  inline T2 __float2##name2##_rn(float x) { return {x, x}; }                                            \
  inline T2 __floats2##name2##_rn(float x, float y) { return {x, y}; }                                  \
  inline T2 __float22##name2##_rn(float2 a) { return {a.x, a.y}; }                                      \
  inline float2 __##name2##2float2(T2 a) { return {a.x, a.y}; }                                         \
  inline T __low2##name(T2 a) { return a.x; }                                                           \
  inline T __high2##name(T2 a) { return a.y; }                                                          \
  inline float __low2float(T2 a) { return a.x; }                                                        \
  inline float __high2float(T2 a) { return a.y; }                                                       \
  inline T2 __low2##name2(T2 a) { return {a.x, a.x}; }                                                  \
  inline T2 __high2##name2(T2 a) { return {a.y, a.y}; }                                                 \
  inline T2 __lows2##name2(T2 a, T2 b) { return {a.x, b.x}; }                                           \
  inline T2 __highs2##name2(T2 a, T2 b) { return {a.y, b.y}; }                                          \
  inline T2 __lowhigh2highlow(T2 a) { return {a.y, a.x}; }                                              \
  inline bool __hisnan(T a) { return isnan(float(a)); }                                                 \
  inline int __hisinf(T a) { return isinf(float(a)) ? a.bits >> 15 ? -1 : 1 : 0; }                      \
  inline T __hneg(T a) { return __ushort_as_##name(a.bits ^ 0x8000); }                                  \
  inline T __habs(T a) { return __ushort_as_##name(a.bits & 0x7fff); }                                  \
  inline T __hmax(T a, T b) { return offroad::max(float(a), float(b)); }                                \
  inline T __hmin(T a, T b) { return offroad::min(float(a), float(b)); }                                \
  inline T __hmax_nan(T a, T b) { return __hisnan(a) || __hisnan(b) ? T(NAN) : __hmax(a, b); }          \
  inline T __hmin_nan(T a, T b) { return __hisnan(a) || __hisnan(b) ? T(NAN) : __hmin(a, b); }          \
  inline T __hfma(T a, T b, T c) { return double(a) * double(b) + double(c); }                          \
  inline T2 __hneg2(T2 a) { return {__hneg(a.x), __hneg(a.y)}; }                                        \
  inline T __hfma_relu(T a, T b, T c) { return __hfma(a, b, c) < 0.f ? T(0) : __hfma(a, b, c); }        \
  inline T2 __habs2(T2 a) { return {__habs(a.x), __habs(a.y)}; }                                        \
  inline T2 __hmax2(T2 a, T2 b) { return {__hmax(a.x, b.x), __hmax(a.y, b.y)}; }                        \
  inline T2 __hmin2(T2 a, T2 b) { return {__hmin(a.x, b.x), __hmin(a.y, b.y)}; }                        \
  inline T2 __hfma2(T2 a, T2 b, T2 c) { return {__hfma(a.x, b.x, c.x), __hfma(a.y, b.y, c.y)}; }        \
  inline T2 __hfma2_relu(T2 a, T2 b, T2 c) { return {__hfma_relu(a.x, b.x, c.x), __hfma_relu(a.y, b.y, c.y)}; } \
  template <offroad::Same<T> A> inline A operator-(A a) { return __hneg(a); }                           \
  template <offroad::Same<T2> A> inline A operator-(A a) { return __hneg2(a); }                         \
  OFFROAD_BOTH(T2, ==) OFFROAD_BOTH(T2, !=) OFFROAD_BOTH(T2, <)                                         \
  OFFROAD_BOTH(T2, <=) OFFROAD_BOTH(T2, >) OFFROAD_BOTH(T2, >=)                                         \
  template <offroad::Same<T> A> inline A& operator++(A& a) { return a += T(1); }                        \
  template <offroad::Same<T> A> inline A& operator--(A& a) { return a -= T(1); }                        \
  template <offroad::Same<T> A> inline A operator++(A& a, int) { return std::exchange(a, a + T(1)); }   \
  template <offroad::Same<T> A> inline A operator--(A& a, int) { return std::exchange(a, a - T(1)); }   \
  OFFROAD_ARITHMETIC(T, T2, +, add) OFFROAD_ARITHMETIC(T, T2, -, sub)                                   \
  OFFROAD_ARITHMETIC(T, T2, *, mul) OFFROAD_ARITHMETIC(T, T2, /, div)                                   \
  inline T2 __h2div(T2 a, T2 b) { return __hdiv2(a, b); }                                               \
  OFFROAD_COMPARISON(T, T2, ==, eq) OFFROAD_COMPARISON(T, T2, !=, ne) OFFROAD_COMPARISON(T, T2, <, lt)  \
  OFFROAD_COMPARISON(T, T2, <=, le) OFFROAD_COMPARISON(T, T2, >, gt) OFFROAD_COMPARISON(T, T2, >=, ge)  \
  OFFROAD_FUNCTION(T, T2, exp, expf(x)) OFFROAD_FUNCTION(T, T2, exp2, exp2f(x))                         \
  OFFROAD_FUNCTION(T, T2, log, logf(x)) OFFROAD_FUNCTION(T, T2, log2, log2f(x))                         \
  OFFROAD_FUNCTION(T, T2, sqrt, sqrtf(x)) OFFROAD_FUNCTION(T, T2, rsqrt, 1 / sqrtf(x))                  \
  OFFROAD_FUNCTION(T, T2, sin, sinf(x)) OFFROAD_FUNCTION(T, T2, cos, cosf(x))                           \
  OFFROAD_FUNCTION(T, T2, floor, floorf(x)) OFFROAD_FUNCTION(T, T2, ceil, ceilf(x))                     \
  OFFROAD_FUNCTION(T, T2, rint, rintf(x)) OFFROAD_FUNCTION(T, T2, trunc, truncf(x))                     \
  OFFROAD_FUNCTION(T, T2, rcp, 1 / x) OFFROAD_FUNCTION(T, T2, tanh, tanhf(x))

OFFROAD_SMALL_FLOAT(__half, __half2, half, half2)
OFFROAD_SMALL_FLOAT(__nv_bfloat16, __nv_bfloat162, bfloat16, bfloat162)
using half = __half;
using half2 = __half2;
using nv_half = __half;
using nv_half2 = __half2;
using nv_bfloat16 = __nv_bfloat16;
using nv_bfloat162 = __nv_bfloat162;
#define CUDART_ZERO_FP16 __half(0)
#define CUDART_ONE_FP16 __half(1)
#define CUDART_ZERO_BF16 __nv_bfloat16(0)
#define CUDART_ONE_BF16 __nv_bfloat16(1)
