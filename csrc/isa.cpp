#include "isa.h"

#include <atomic>
#include <stdexcept>

#if defined(__x86_64__)
#include <cpuid.h>
#elif defined(__aarch64__) && defined(__linux__)
#include <sys/auxv.h>
#endif

namespace offroad {

namespace avx512 { extern const Kernels kernels; }
namespace avx2 { extern const Kernels kernels; }
namespace neon { extern const Kernels kernels; }
namespace baseline { extern const Kernels kernels; }
namespace wide { extern const Kernels kernels; }

namespace {

struct Isa {
  std::string name;
  const Kernels* kernels;
};

std::vector<Isa> detect() {
  std::vector<Isa> found;
#ifdef __x86_64__
  __builtin_cpu_init();
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) {
#ifdef OFFROAD_HAS_AVX512
    if (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
        __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl"))
      found.push_back({"avx512", &avx512::kernels});
#endif
#ifdef OFFROAD_HAS_AVX2
    found.push_back({"avx2", &avx2::kernels});
#endif
  }
#endif
#ifdef OFFROAD_HAS_NEON
  found.push_back({"neon", &neon::kernels});
#endif
  found.push_back({"baseline", &baseline::kernels});
#ifdef OFFROAD_HAS_WIDE
  found.push_back({"wide", &wide::kernels});
#endif
  return found;
}

// Only where they beat widening to fp32, which on Intel's CPUs and on Apple's they do not.
bool detect_bf16_products() {
#if defined(__x86_64__)
  unsigned a = 0, b, c, d;
  __builtin_cpu_init();
  return __builtin_cpu_is("amd") && __get_cpuid_count(7, 1, &a, &b, &c, &d) && (a >> 5 & 1);
#elif defined(__aarch64__) && defined(__linux__)
  return getauxval(AT_HWCAP2) >> 14 & 1;
#else
  return false;
#endif
}

#ifdef __x86_64__
const bool cpu_has_avx_vnni = [] {
  unsigned a = 0, b, c, d;
  return __get_cpuid_count(7, 1, &a, &b, &c, &d) && (a >> 4 & 1);
}();
#endif

const bool cpu_has_bf16_products = detect_bf16_products();
std::atomic<bool> bf16_products_allowed{true};
const std::vector<Isa> supported = detect();
std::atomic<const Isa*> active{&supported.front()};
std::atomic<bool> avx_vnni_forced{false};

}  // namespace

const Kernels& active_kernels() { return *active.load()->kernels; }

// The test kernels emulate them.
bool has_bf16_products() { return bf16_products_allowed && (cpu_has_bf16_products || active.load()->name == "wide"); }

bool is_intel() {
#ifdef __x86_64__
  return __builtin_cpu_is("intel");
#else
  return false;
#endif
}

bool streams_through_l2() {
#ifdef __x86_64__
  return __builtin_cpu_is("amd") && __builtin_cpu_supports("avx512f");
#else
  return false;
#endif
}

bool has_byte_products() {
#if defined(__aarch64__) && defined(__linux__)
  return getauxval(AT_HWCAP) >> 20 & 1;
#elif defined(__x86_64__)
  const std::string& isa = active.load()->name;
  // Beside AVX-512, the AVX2 kernels run only when they are asked for, to stand for an older CPU.
  if (isa == "avx2") return cpu_has_avx_vnni && (avx_vnni_forced || !__builtin_cpu_supports("avx512f"));
  return isa == "avx512" ? __builtin_cpu_supports("avx512vnni") : isa == "wide";
#else
  return true;  // as all of Apple's do
#endif
}

void allow_bf16_products(bool allowed) { bf16_products_allowed = allowed; }

void force_avx_vnni(bool forced) { avx_vnni_forced = forced; }

std::string active_isa() { return active.load()->name; }

std::vector<std::string> supported_isas() {
  std::vector<std::string> names;
  for (const Isa& isa : supported) names.push_back(isa.name);
  return names;
}

void use_isa(const std::string& name) {
  for (const Isa& isa : supported)
    if (isa.name == name) return active.store(&isa);
  throw std::invalid_argument("this CPU lacks the instruction set " + name);
}

}  // namespace offroad
