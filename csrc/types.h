// Plain data shared by the host code and the per-ISA kernels.
// Functions here must be static: a shared inline copy could be the AVX-512 one.
#pragma once

#include <cstddef>
#include <cstdint>

namespace offroad {

using Index = int64_t;

enum class DType : uint8_t { f32, bf16, f16, f8, i8, i16, i32, i64, boolean, other };

static constexpr Index size_of(DType type) {
  switch (type) {
    case DType::i64: return 8;
    case DType::f32: case DType::i32: return 4;
    case DType::bf16: case DType::f16: case DType::i16: return 2;
    default: return 1;
  }
}

static constexpr bool is_float(DType type) { return type == DType::f32 || type == DType::bf16 || type == DType::f16; }

// A 2-D table with byte strides; `data` is null when the argument is absent.
struct Matrix {
  char* data;
  Index row, column;
  DType dtype;
};

// A (outer, token, head, item) tensor with byte strides. Packed tensors have outer == 0.
struct Operand {
  char* data;
  Index outer, token, head, item;
  DType dtype;
};

struct Range {
  Index begin, end;
};

static constexpr Index length(Range range) { return range.end - range.begin; }

static constexpr char* at(const Operand& x, Index outer, Index token, Index head) {
  return x.data + outer * x.outer + token * x.token + head * x.head;
}

static constexpr Index lesser(Index a, Index b) { return a < b ? a : b; }
static constexpr Index greater(Index a, Index b) { return a > b ? a : b; }
static constexpr Index clamp(Index x, Index low, Index high) { return lesser(greater(x, low), high); }
static constexpr Index ceil_div(Index a, Index b) { return (a + b - 1) / b; }
static constexpr Index round_up(Index a, Index b) { return ceil_div(a, b) * b; }

}  // namespace offroad
