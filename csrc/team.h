// Keeps torch's threads at hand through a replayed step. Between two layers the calling thread works alone, and memory
// would idle. So each other thread then fetches the weights that it went on to read in the step before.
#pragma once

#include <functional>
#include <memory>

#include "threads.h"

namespace offroad {

struct Member;

// The interpreter lock guards `start_step` and `hold`.
class Team {
 public:
  Team();
  ~Team();

  void start_step(int threads);

  // Runs `body` on this thread, in a parallel region. So torch's own operators would get one thread there.
  void hold(const std::function<void()>& body);

  // Runs job(shared) on that many threads of the team that this thread holds. False if it holds none.
  static bool run(int threads, Job job, void* shared);

 private:
  std::unique_ptr<Member[]> members_;
  int threads_ = 0, size_ = 0;  // asked for, and given
  bool has_run_ = false, is_useful_ = false, is_held_ = false;
};

struct Extent {
  const char* first;
  Index count;
};

// For a thread's first task of a product.
void note_reading(Extent multipliers, Extent weights);

}  // namespace offroad
