// Probes of this CPU's limits, compiled for it at benchmark time.
#include <cstddef>

#if defined(__AVX512F__)
constexpr int kBytes = 64;
#elif defined(__AVX__)
constexpr int kBytes = 32;
#else
constexpr int kBytes = 16;
#endif
typedef float Vec __attribute__((vector_size(kBytes)));

static volatile float seed = 0.5f, sink;

// Returns the flops done.
extern "C" double multiply_add(long steps) {
#ifdef __aarch64__
  constexpr int kChains = 24;
#else
  constexpr int kChains = 12;
#endif
  const Vec factor = seed - Vec{};
  Vec chain[kChains];
  for (int i = 0; i < kChains; ++i) chain[i] = factor + float(i);
  for (long step = 0; step < steps; ++step)
#pragma GCC unroll 24
    for (int i = 0; i < kChains; ++i) chain[i] = chain[i] * factor + factor;
  for (int i = 0; i < kChains; ++i) sink = chain[i][0];
  return 2.0 * steps * kChains * (kBytes / 4);
}

// Reads aligned memory in four prefetched streams, which is faster than one. Returns the bytes read.
extern "C" double read_memory(const Vec* data, size_t bytes, long passes) {
  constexpr int kStreams = 4, kLine = 64 / kBytes;
  const size_t count = bytes / 64 / kStreams * kLine;
  Vec sum[kStreams][kLine] = {};
  for (long pass = 0; pass < passes; ++pass)
    for (size_t i = 0; i < count; i += kLine)
      for (int s = 0; s < kStreams; ++s) {
        __builtin_prefetch(data + s * count + i + 16 * kLine);
        for (int j = 0; j < kLine; ++j) sum[s][j] += data[s * count + i + j];
      }
  for (auto& stream : sum)
    for (Vec part : stream) sink = part[0];
  return double(passes) * count * kStreams * kBytes;
}
