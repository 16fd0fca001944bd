// float4 and its kin.
#pragma once

#define OFFROAD_VECTORS_BUT_3(name, T)                                               \
  struct name##1 { T x; };                                                           \
  struct alignas(2 * sizeof(T)) name##2 { T x, y; };                                 \
  struct alignas(sizeof(T) < 4 ? 4 * sizeof(T) : 16) name##4 { T x, y, z, w; };      \
  constexpr name##1 make_##name##1(T x) { return {x}; }                              \
  constexpr name##2 make_##name##2(T x, T y) { return {x, y}; }                      \
  constexpr name##3 make_##name##3(T x, T y, T z) { return {x, y, z}; }              \
  constexpr name##4 make_##name##4(T x, T y, T z, T w) { return {x, y, z, w}; }
#define OFFROAD_VECTORS(name, T) \
  struct name##3 { T x, y, z; }; \
  OFFROAD_VECTORS_BUT_3(name, T)

OFFROAD_VECTORS(char, signed char)
OFFROAD_VECTORS(uchar, unsigned char)
OFFROAD_VECTORS(short, short)
OFFROAD_VECTORS(ushort, unsigned short)
OFFROAD_VECTORS(int, int)
OFFROAD_VECTORS_BUT_3(uint, unsigned)
OFFROAD_VECTORS(long, long)
OFFROAD_VECTORS(ulong, unsigned long)
OFFROAD_VECTORS(longlong, long long)
OFFROAD_VECTORS(ulonglong, unsigned long long)
OFFROAD_VECTORS(float, float)
OFFROAD_VECTORS(double, double)
