// What rewritten source calls, and the runtime supplies.
#pragma once
#include <stddef.h>
#include <stdint.h>

struct uint3 {
  unsigned x, y, z;
};
struct dim3 {
  unsigned x, y, z;
  constexpr dim3(unsigned x = 1, unsigned y = 1, unsigned z = 1) : x(x), y(y), z(z) {}
  constexpr dim3(uint3 v) : x(v.x), y(v.y), z(v.z) {}
  constexpr operator uint3() const { return {x, y, z}; }
};

namespace offroad {

constexpr size_t kMostShared = 163 << 10;  // as on a GPU of capability 8.0

struct Launch {
  const char* name;
  dim3 grid, block;
  size_t shared_bytes;
  void (*body)(const void*);
  const void* closure;
  size_t closure_bytes;
};
// False for an empty grid or block, which CUDA reports only to those who ask.
bool run(const Launch&);

// Memory that kernels may use, for as long as its owner says that it is there.
struct Owner {
  virtual bool holds(const void* start, size_t bytes) const = 0;
  virtual ~Owner() = default;
};
void admit(const void* start, size_t bytes, size_t item_bytes, Owner* owner);
void* allocate(size_t bytes);
bool release(void* start);
uint64_t launch_count();

// A kernel that the program holds only as `void*`, and how to launch it on an array of its arguments' addresses.
struct Indirect {
  const char* name;
  void (*launch)(const char* name, const void* kernel, dim3 grid, dim3 block, size_t shared_bytes, void** arguments);
};
Indirect& indirect(const void* kernel);

// These never change within one GPU thread, which is all that the compiler ever sees.
[[gnu::const]] unsigned coordinate(int which) noexcept;
[[gnu::const]] unsigned thread_rank() noexcept;
[[gnu::const]] bool on_device() noexcept;
[[gnu::const]] bool in_lockstep() noexcept;
[[gnu::const]] void* static_shared(const void* key, size_t bytes) noexcept;
[[gnu::const]] void* dynamic_shared() noexcept;

// A thread's place in the program, by which lockstep orders the threads.
void enter(unsigned id) noexcept;
void leave() noexcept;
void reach(unsigned statement) noexcept;

enum class Meeting { shuffle, ballot, match };
uint64_t meet(Meeting, unsigned mask, uint64_t value, unsigned source) noexcept;
unsigned active_lanes() noexcept;
struct Votes {
  unsigned yes, all;
};
Votes barrier(bool vote) noexcept;

// Reads `bytes` into `old`, and then stores what `change` makes of them.
void atomically(void* address, size_t bytes, void* old, void (*change)(void* value, const void* how), const void* how) noexcept;

[[noreturn]] void fail(const char* what);

}  // namespace offroad

// The compiler does not instrument the C library, so device code calls these in its place.
void* offroad_memcpy(void* to, const void* from, size_t bytes) noexcept;
void* offroad_memset(void* to, int value, size_t bytes) noexcept;
int offroad_printf(const char* format, ...) noexcept;
[[noreturn]] void offroad_assert_fail(const char* test, const char* file, unsigned line, const char* function);
