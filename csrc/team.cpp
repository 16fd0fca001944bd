#include "team.h"

#include <atomic>
#include <exception>
#include <thread>
#include <vector>

namespace offroad {

struct alignas(128) Member {
  std::atomic<Job> job{nullptr};
  void* shared = nullptr;
  int team = 0;

  // These addresses are only prefetched, so they may go stale.
  alignas(128) std::vector<Extent> reads;  // two for each product of a step
  size_t next = 0;
  bool has_fetched = false;
};

namespace {

constexpr Index kMostFetched = 512 << 10;  // about what L2 keeps
constexpr int kSpins = 100'000;            // about as long as OpenMP's, and then a waiting thread gives way

thread_local Team* held = nullptr;
thread_local Member* self = nullptr;

void dismissal(void*, int, int) {}

void relax() {
#if defined(__x86_64__)
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  asm volatile("yield");
#endif
}

template <class Condition>
void wait_until(Condition is_met) {
  for (int spins = 0; !is_met(); spins += spins < kSpins) {
    if (spins == kSpins) std::this_thread::yield();
    relax();
  }
}

void fetch_until_called(Member& member) {
  for (size_t i = member.next; i < member.next + 2 && i < member.reads.size(); ++i) {
    const Extent read = member.reads[i];
    for (Index byte = 0; byte < lesser(read.count, kMostFetched); byte += 64) {
      if (member.job.load(std::memory_order_relaxed)) return;
      if (byte % 512 == 0) relax();  // Zen drops the prefetches that come faster than memory serves them
      __builtin_prefetch(read.first + byte, 0, 2);
    }
  }
  member.has_fetched = true;
}

void serve(Member& member, int thread) {
  self = &member;
  for (Job job = nullptr; job != dismissal; member.job.store(nullptr, std::memory_order_release)) {
    if (!member.has_fetched) fetch_until_called(member);
    wait_until([&] { return (job = member.job.load(std::memory_order_acquire)); });
    job(member.shared, thread, member.team);
  }
  self = nullptr;
}

}  // namespace

Team::Team() = default;
Team::~Team() = default;

void Team::start_step(int threads) {
  if (is_held_) return;
  if (threads != threads_) members_.reset(new Member[threads]), threads_ = threads, has_run_ = false;
  // A step may have no product that is large enough to share.
  is_useful_ = threads > 1 && (!has_run_ || !members_[1].reads.empty()) && may_spin(threads);
  for (int i = 0; i < threads; ++i) members_[i].next = 0, members_[i].has_fetched = false;
}

void Team::hold(const std::function<void()>& body) {
  if (!is_useful_ || is_held_ || held) return body();
  is_held_ = true;
  std::exception_ptr error;
  auto enter = [&](int thread, int team) {
    if (thread > 0) return serve(members_[thread], thread);
    held = this, size_ = team;
    try {
      body();
    } catch (...) {
      error = std::current_exception();
    }
    held = nullptr;
    for (int i = 1; i < team; ++i) members_[i].job.store(dismissal, std::memory_order_release);
  };
  on_threads(threads_, [](void* shared, int thread, int team) { (*static_cast<decltype(enter)*>(shared))(thread, team); }, &enter);
  has_run_ = true, is_held_ = false;
  if (error) std::rethrow_exception(error);
}

bool Team::run(int threads, Job job, void* shared) {
  if (!held) return false;
  Member* members = held->members_.get();
  const int team = int(lesser(threads, held->size_));
  for (int i = 1; i < team; ++i) members[i].shared = shared, members[i].team = team, members[i].job.store(job, std::memory_order_release);
  job(shared, 0, team);
  for (int i = 1; i < team; ++i) wait_until([&] { return !members[i].job.load(std::memory_order_acquire); });
  return true;
}

void note_reading(Extent multipliers, Extent weights) {
  if (!self) return;
  if (self->reads.size() <= self->next) self->reads.resize(self->next + 2);
  self->reads[self->next++] = multipliers, self->reads[self->next++] = weights;
  self->has_fetched = false;
}

}  // namespace offroad
