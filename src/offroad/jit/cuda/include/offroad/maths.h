// CUDA's maths beyond the C library's. Its fast approximations are computed in full.
#pragma once

namespace offroad {
template <class To, class From>
constexpr To bits_as(const From& value) { return __builtin_bit_cast(To, value); }

// As a GPU converts: to the nearest that fits. NaN gives zero, or the top bit alone if either type has 64 bits.
template <class To, class From>
inline To saturated(double value) {
  using Limits = std::numeric_limits<To>;
  if (value != value) return sizeof(To) == 8 || sizeof(From) == 8 ? To(1ull << (8 * sizeof(To) - 1)) : 0;
  return value <= double(Limits::min()) ? Limits::min() : value >= double(Limits::max()) ? Limits::max() : To(value);
}

// The volatile copies keep the work between the two changes of mode.
template <class To, class Work, class From>
inline To rounded(int mode, Work work, From a, From b = 0, From c = 0) {
  fesetround(mode);
  volatile From x = a, y = b, z = c;
  volatile To result = work(x, y, z);
  fesetround(FE_TONEAREST);
  return result;
}

// By halving. Near 1, erfc keeps the digits that erf loses.
inline double inverse_of_erf(double y) {
  double size = fabs(y), low = 0, high = size < 0.5 ? size : 6;
  if (!(size < 1)) return size == 1 ? copysign(INFINITY, y) : NAN;
  for (int step = 0; step < 56; ++step) {
    double middle = (low + high) / 2;
    ((size < 0.5 ? erf(middle) < size : erfc(middle) > 1 - size) ? low : high) = middle;
  }
  return copysign(high, y);
}

// Only a .cu file sees these, since a .cpp file may define its own.
#define OFFROAD_EXTREMES(Result, A, B)                                                       \
  constexpr Result min(A a, B b) { return (Result)a < (Result)b ? a : b; }   \
  constexpr Result max(A a, B b) { return (Result)a > (Result)b ? a : b; }
#define OFFROAD_INTEGER_EXTREMES(T)             \
  OFFROAD_EXTREMES(T, T, T)                     \
  OFFROAD_EXTREMES(unsigned T, unsigned T, T)   \
  OFFROAD_EXTREMES(unsigned T, T, unsigned T)   \
  OFFROAD_EXTREMES(unsigned T, unsigned T, unsigned T)
#define OFFROAD_REAL_EXTREMES(Result, A, B)                                \
  constexpr Result min(A a, B b) { return a < b || b != b ? a : b; }       \
  constexpr Result max(A a, B b) { return a > b || b != b ? a : b; }
OFFROAD_INTEGER_EXTREMES(int)
OFFROAD_INTEGER_EXTREMES(long)
OFFROAD_INTEGER_EXTREMES(long long)
OFFROAD_REAL_EXTREMES(float, float, float)
OFFROAD_REAL_EXTREMES(double, double, double)
OFFROAD_REAL_EXTREMES(double, float, double)
OFFROAD_REAL_EXTREMES(double, double, float)
}  // namespace offroad

constexpr long long llmin(long long a, long long b) { return offroad::min(a, b); }
constexpr long long llmax(long long a, long long b) { return offroad::max(a, b); }
constexpr unsigned umin(unsigned a, unsigned b) { return offroad::min(a, b); }
constexpr unsigned umax(unsigned a, unsigned b) { return offroad::max(a, b); }

// These are templates so that a C library's own, or a program's, may stand beside them.
#define OFFROAD_REAL(name, value)                                      \
  template <class = void> inline double name(double x) { return value; } \
  template <class = void> inline float name(float x) { return value; }   \
  template <class = void> inline float name##f(float x) { return value; }
OFFROAD_REAL(rsqrt, 1 / sqrt(x))
OFFROAD_REAL(rcbrt, 1 / cbrt(x))
OFFROAD_REAL(sinpi, sin(M_PI * remainder(double(x), 2.)))
OFFROAD_REAL(cospi, cos(M_PI * remainder(double(x), 2.)))
OFFROAD_REAL(erfinv, offroad::inverse_of_erf(x))
OFFROAD_REAL(normcdf, erfc(-double(x) * M_SQRT1_2) / 2)

// The C library declares these names, and does not export them.
#define __expf expf
#define __exp10f exp10f
#define __logf logf
#define __log2f log2f
#define __log10f log10f
#define __sinf sinf
#define __cosf cosf
#define __tanf tanf
#define __tanhf tanhf
#define __powf powf
#define __sincosf offroad_sincos

// Device code gets these for the C library's, whose stores would go unseen.
template <class X, class T> inline void offroad_sincos(X x, T* sine, T* cosine) { *sine = sin(T(x)), *cosine = cos(T(x)); }
template <class X, class T> inline T offroad_modf(X x, T* whole) { return *whole = trunc(T(x)), copysign(isinf(T(x)) ? T(0) : T(x) - trunc(T(x)), T(x)); }
template <class T> inline auto offroad_frexp(T x, int* exponent) {
  int found;
  auto fraction = frexp(x, &found);
  return *exponent = found, fraction;
}
namespace std {
template <class From, class To> constexpr To offroad_copy(From from, From end, To to) {
  while (from != end) *to++ = *from++;
  return to;
}
template <class From, class To> constexpr To offroad_copy_n(From from, size_t count, To to) { return offroad_copy(from, from + count, to); }
using ::offroad_frexp, ::offroad_memcpy, ::offroad_memset, ::offroad_modf, ::offroad_printf;
}

template <class X, class T> inline void sincospi(X x, T* sine, T* cosine) { *sine = sinpi(T(x)), *cosine = cospi(T(x)); }
template <class X> inline void sincospif(X x, float* sine, float* cosine) { sincospi(x, sine, cosine); }
inline float __saturatef(float x) { return x > 0 ? offroad::min(x, 1.f) : 0; }
inline float __fdividef(float a, float b) { return a / b; }
inline float fdividef(float a, float b) { return a / b; }
inline float __frsqrt_rn(float x) { return 1 / sqrt(double(x)); }
inline float norm3df(float a, float b, float c) { return sqrt(double(a) * a + double(b) * b + double(c) * c); }
inline float rnorm3df(float a, float b, float c) { return 1 / norm3df(a, b, c); }

// `value` is an expression in a, b and c, of which the function takes one, two or all.
#define OFFROAD_TAKES_1(T) T a
#define OFFROAD_TAKES_2(T) T a, T b
#define OFFROAD_TAKES_3(T) T a, T b, T c
#define OFFROAD_DIRECTED(name, mode, count, From, To, value, ...) \
  inline To name(OFFROAD_TAKES_##count(From)) { return offroad::rounded<To>(mode, [](From a, From b, From c) -> To { return value; }, __VA_ARGS__); }
#define OFFROAD_EACH_MODE(name, count, From, To, value, ...)                      \
  inline To name##_rn(OFFROAD_TAKES_##count(From)) { return value; }              \
  OFFROAD_DIRECTED(name##_rz, FE_TOWARDZERO, count, From, To, value, __VA_ARGS__) \
  OFFROAD_DIRECTED(name##_rd, FE_DOWNWARD, count, From, To, value, __VA_ARGS__)   \
  OFFROAD_DIRECTED(name##_ru, FE_UPWARD, count, From, To, value, __VA_ARGS__)
#define OFFROAD_BASICS(letter, T, fused)                       \
  OFFROAD_EACH_MODE(__##letter##add, 2, T, T, a + b, a, b)     \
  OFFROAD_EACH_MODE(__##letter##sub, 2, T, T, a - b, a, b)     \
  OFFROAD_EACH_MODE(__##letter##mul, 2, T, T, a * b, a, b)     \
  OFFROAD_EACH_MODE(__##letter##div, 2, T, T, a / b, a, b)     \
  OFFROAD_EACH_MODE(__##letter##rcp, 1, T, T, 1 / a, a)        \
  OFFROAD_EACH_MODE(__##letter##sqrt, 1, T, T, sqrt(a), a)     \
  OFFROAD_EACH_MODE(fused, 3, T, T, fma(a, b, c), a, b, c)     \
  OFFROAD_EACH_MODE(__int2##T, 1, int, T, a, a)                \
  OFFROAD_EACH_MODE(__uint2##T, 1, unsigned, T, a, a)          \
  OFFROAD_EACH_MODE(__ll2##T, 1, long long, T, a, a)           \
  OFFROAD_EACH_MODE(__ull2##T, 1, unsigned long long, T, a, a)
OFFROAD_BASICS(f, float, __fmaf)
OFFROAD_BASICS(d, double, __fma)
OFFROAD_EACH_MODE(__double2float, 1, double, float, a, a)

#define OFFROAD_ROUNDINGS(name, From, To)                                                \
  inline To name##_rn(From x) { return offroad::saturated<To, From>(rint(double(x))); }  \
  inline To name##_rz(From x) { return offroad::saturated<To, From>(trunc(double(x))); } \
  inline To name##_rd(From x) { return offroad::saturated<To, From>(floor(double(x))); } \
  inline To name##_ru(From x) { return offroad::saturated<To, From>(ceil(double(x))); }
#define OFFROAD_TO_INTEGERS(from, From)                \
  OFFROAD_ROUNDINGS(__##from##2int, From, int)         \
  OFFROAD_ROUNDINGS(__##from##2uint, From, unsigned)   \
  OFFROAD_ROUNDINGS(__##from##2ll, From, long long)    \
  OFFROAD_ROUNDINGS(__##from##2ull, From, unsigned long long)
OFFROAD_TO_INTEGERS(float, float)
OFFROAD_TO_INTEGERS(double, double)
inline int __float_as_int(float x) { return offroad::bits_as<int>(x); }
inline unsigned __float_as_uint(float x) { return offroad::bits_as<unsigned>(x); }
inline float __int_as_float(int x) { return offroad::bits_as<float>(x); }
inline float __uint_as_float(unsigned x) { return offroad::bits_as<float>(x); }
inline long long __double_as_longlong(double x) { return offroad::bits_as<long long>(x); }
inline double __longlong_as_double(long long x) { return offroad::bits_as<double>(x); }
inline int __double2hiint(double x) { return __double_as_longlong(x) >> 32; }
inline int __double2loint(double x) { return __double_as_longlong(x); }
inline double __hiloint2double(int high, int low) { return offroad::bits_as<double>(uint64_t(high) << 32 | unsigned(low)); }

inline int __popc(unsigned x) { return __builtin_popcount(x); }
inline int __popcll(unsigned long long x) { return __builtin_popcountll(x); }
inline int __clz(int x) { return x ? __builtin_clz(x) : 32; }
inline int __clzll(long long x) { return x ? __builtin_clzll(x) : 64; }
inline int __ffs(int x) { return __builtin_ffs(x); }
inline int __ffsll(long long x) { return __builtin_ffsll(x); }
inline unsigned __brev(unsigned x) {
  unsigned reversed = 0;
  for (int bit = 0; bit < 32; ++bit) reversed |= (x >> bit & 1) << (31 - bit);
  return reversed;
}
inline unsigned long long __brevll(unsigned long long x) { return uint64_t(__brev(x)) << 32 | __brev(x >> 32); }
inline int __mul24(int a, int b) { return (a << 8 >> 8) * (b << 8 >> 8); }
inline unsigned __umul24(unsigned a, unsigned b) { return (a & 0xffffff) * (b & 0xffffff); }
inline unsigned __sad(int a, int b, unsigned sum) { return sum + llabs(1ll * a - b); }
inline unsigned __usad(unsigned a, unsigned b, unsigned sum) { return sum + llabs(1ll * a - b); }
inline int __mulhi(int a, int b) { return int64_t(a) * b >> 32; }
inline unsigned __umulhi(unsigned a, unsigned b) { return uint64_t(a) * b >> 32; }
inline unsigned long long __umul64hi(unsigned long long a, unsigned long long b) { return (unsigned __int128)a * b >> 64; }
inline unsigned __funnelshift_l(unsigned low, unsigned high, unsigned by) { return (uint64_t(high) << 32 | low) << by % 32 >> 32; }
inline unsigned __funnelshift_r(unsigned low, unsigned high, unsigned by) { return (uint64_t(high) << 32 | low) >> by % 32; }
inline unsigned __byte_perm(unsigned low, unsigned high, unsigned selector) {
  unsigned chosen = 0;
  for (int i = 0; i < 4; ++i) chosen |= unsigned((uint64_t(high) << 32 | low) >> 8 * (selector >> 4 * i & 7) & 255) << 8 * i;
  return chosen;
}
inline int __dp4a(int a, int b, int sum) {
  for (int bit = 0; bit < 32; bit += 8) sum += int8_t(a >> bit) * int8_t(b >> bit);
  return sum;
}
inline unsigned __dp4a(unsigned a, unsigned b, unsigned sum) {
  for (int bit = 0; bit < 32; bit += 8) sum += uint8_t(a >> bit) * uint8_t(b >> bit);
  return sum;
}

// Bytes or halves of a word, each by itself.
#define OFFROAD_PACKED(name, Part, value)                                 \
  inline unsigned name(unsigned x, unsigned y) {                          \
    unsigned word = 0;                                                    \
    for (unsigned bit = 0; bit < 32; bit += 8 * sizeof(Part)) {           \
      int a = Part(x >> bit), b = Part(y >> bit);                         \
      word |= unsigned(std::make_unsigned_t<Part>(value)) << bit;         \
    }                                                                     \
    return word;                                                          \
  }
#define OFFROAD_ALL_PACKED(count, Signed, Unsigned)                                                                      \
  OFFROAD_PACKED(__vadd##count, Signed, a + b) OFFROAD_PACKED(__vsub##count, Signed, a - b)                              \
  OFFROAD_PACKED(__vaddss##count, Signed, (offroad::saturated<Signed, int>(a + b)))                                      \
  OFFROAD_PACKED(__vsubss##count, Signed, (offroad::saturated<Signed, int>(a - b)))                                      \
  OFFROAD_PACKED(__vcmpeq##count, Signed, -(a == b)) OFFROAD_PACKED(__vcmpne##count, Signed, -(a != b))                  \
  OFFROAD_PACKED(__vmaxs##count, Signed, offroad::max(a, b)) OFFROAD_PACKED(__vmins##count, Signed, offroad::min(a, b))                    \
  OFFROAD_PACKED(__vmaxu##count, Unsigned, offroad::max(a, b)) OFFROAD_PACKED(__vminu##count, Unsigned, offroad::min(a, b))
OFFROAD_ALL_PACKED(4, int8_t, uint8_t)
OFFROAD_ALL_PACKED(2, int16_t, uint16_t)

#define CUDART_INF_F INFINITY
#define CUDART_NAN_F NAN
#define CUDART_MAX_NORMAL_F FLT_MAX
#define CUDART_L2E_F 1.442695041f
#define CUDART_LN2_F 0.693147181f
#define CUDART_PI_F 3.141592654f
#define CUDART_INF ((double)INFINITY)
#define CUDART_PI M_PI
