#include "threads.h"

#include <dlfcn.h>
#include <strings.h>

#include <atomic>
#include <cstdlib>
#include <new>
#include <optional>

#ifdef __x86_64__
#include <xmmintrin.h>
#endif

#include "isa.h"
#include "team.h"

namespace offroad {
namespace {

// A second OpenMP runtime would spin against torch's, 50 times slower, so none is linked.
void (*gomp_parallel)(void (*)(void*), void*, unsigned, unsigned) = nullptr;
int (*thread_number)() = nullptr, (*team_size)() = nullptr, (*torch_team_size)() = nullptr, (*count_cores)() = nullptr;

// Denormals can slow a kernel 50-fold.
class FlushDenormals {
#if defined(__x86_64__)
  const unsigned saved_ = _mm_getcsr();

 public:
  FlushDenormals() { _mm_setcsr(saved_ | 0x8040); }
  ~FlushDenormals() { _mm_setcsr(saved_); }
#elif defined(__aarch64__)
  uint64_t saved_;

 public:
  FlushDenormals() {
    asm volatile("mrs %0, fpcr" : "=r"(saved_));
    asm volatile("msr fpcr, %0" : : "r"(saved_ | (1u << 24)) : "memory");
  }
  ~FlushDenormals() { asm volatile("msr fpcr, %0" : : "r"(saved_) : "memory"); }
#endif
};

struct Loop {
  Index count;
  LoopBody body;
  void* context;
  Denormals denormals;
  std::atomic<Index> taken{0};  // beyond each thread's first
};

// A thread's first item is always the same, so a repeated call finds its data in that thread's cache.
void work(void* shared, int thread, int team) {
  Loop& loop = *static_cast<Loop*>(shared);
  std::optional<FlushDenormals> flush;
  if (loop.denormals == Denormals::flushed) flush.emplace();
  for (Index item = thread; item < loop.count; item = loop.count <= team ? loop.count : team + loop.taken++)
    loop.body(loop.context, item, thread);
}

#ifdef __SANITIZE_ADDRESS__
constexpr size_t kLargestKept = 0;  // an exact block each time, so that overruns are seen
#else
constexpr size_t kLargestKept = 32 << 20;
#endif

struct Block {
  void* data = nullptr;
  size_t size = 0;

  void release() {
    std::free(data);
    data = nullptr;
    size = 0;
  }
  ~Block() { release(); }
};
thread_local Block kept;

}  // namespace

bool borrow_openmp(const std::string& library) {
  void* handle = dlopen(library.c_str(), RTLD_LAZY | RTLD_NOLOAD);
  if (!handle) return false;
  thread_number = reinterpret_cast<int (*)()>(dlsym(handle, "omp_get_thread_num"));
  team_size = reinterpret_cast<int (*)()>(dlsym(handle, "omp_get_num_threads"));
  torch_team_size = reinterpret_cast<int (*)()>(dlsym(handle, "omp_get_max_threads"));
  count_cores = reinterpret_cast<int (*)()>(dlsym(handle, "omp_get_num_procs"));
  if (thread_number && team_size && torch_team_size && count_cores)
    gomp_parallel = reinterpret_cast<decltype(gomp_parallel)>(dlsym(handle, "GOMP_parallel"));
  return gomp_parallel != nullptr;
}

int threads_for(double work, int allowed) {
  const double each = active_kernels().lanes == 16 ? 250'000 : 90'000;  // about twice the cost of a fork and join
  if (!gomp_parallel || allowed < 2 || work < 2 * each) return 1;
  return work < allowed * each ? int(work / each) : allowed;
}

bool may_spin(int threads) {
  static const bool is_passive = strcasecmp(std::getenv("OMP_WAIT_POLICY") ?: "", "passive") == 0;
  return gomp_parallel && !is_passive && threads <= count_cores();
}

void on_threads(int threads, Job job, void* shared) {
  struct Region {
    int threads;
    Job job;
    void* shared;
  } region{threads, job, shared};
  const auto join = [](void* context) {
    const Region& region = *static_cast<Region*>(context);
    const int thread = thread_number(), team = int(lesser(region.threads, team_size()));
    if (thread < team) region.job(region.shared, thread, team);
  };
  // Spare threads come along and do nothing: libgomp would end those that a smaller team left out.
  gomp_parallel(join, &region, unsigned(greater(threads, torch_team_size())), 0);
}

void parallel_for(Index count, int threads, LoopBody body, void* context, Denormals denormals) {
  if (count == 0) return;
  Loop loop{count, body, context, denormals};
  if (threads == 1 || count == 1) work(&loop, 0, 1);
  else if (!Team::run(threads, work, &loop)) on_threads(threads, work, &loop);
}

Scratch::Scratch(size_t bytes) {
  if (bytes > kept.size) {
    kept.release();
    if (posix_memalign(&kept.data, 64, bytes) != 0) throw std::bad_alloc();
    kept.size = bytes;
  }
  data_ = static_cast<char*>(kept.data);
}

Scratch::~Scratch() {
  if (kept.size > kLargestKept) kept.release();
}

}  // namespace offroad
