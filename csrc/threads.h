// Parallel loops on torch's own OpenMP threads, and scratch memory for them.
#pragma once

#include <string>

#include "types.h"

namespace offroad {

// Looks up OpenMP through a library that is already loaded. Without it, loops run serially.
bool borrow_openmp(const std::string& library);

// How many of `allowed` threads are worth waking for `work` multiply-adds.
int threads_for(double work, int allowed);

// Whether OpenMP itself would let that many threads spin while they wait.
bool may_spin(int threads);

// Runs the job in a parallel region, whose team may be smaller than was asked.
using Job = void (*)(void* shared, int thread, int team);
void on_threads(int threads, Job job, void* shared);

enum class Denormals { flushed, kept };

using LoopBody = void (*)(void* context, Index item, int thread);
void parallel_for(Index count, int threads, LoopBody body, void* context, Denormals denormals);

// Runs body(item, thread) for each item, handed out in order.
template <class Body>
void parallel_for(Index count, int threads, Body body, Denormals denormals = Denormals::flushed) {
  parallel_for(count, threads, [](void* self, Index item, int thread) { (*static_cast<Body*>(self))(item, thread); },
               &body, denormals);
}

// Aligned memory for one call. The calling thread keeps a small block for its next call.
class Scratch {
 public:
  explicit Scratch(size_t bytes);
  ~Scratch();
  Scratch(const Scratch&) = delete;
  char* data() const { return data_; }

 private:
  char* data_;
};

}  // namespace offroad
