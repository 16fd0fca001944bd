// Runs a launch. It is linked into each extension, and is the one part that is not instrumented.
#include <signal.h>

#include <chrono>
#include <cstdarg>
#include <cstdio>
#include <stdexcept>

#include "accesses.h"
#include "python.h"

namespace offroad {
namespace {

// What Python supplies.
struct Host {
  void* before;  // a Python function that gives the number of threads, or 0 if a CUDA graph is being captured
  void* after;   // one that takes the kernel's name, its seconds, whether it ran in lockstep, and a warning
  void (*parallel)(void (*)(void*), void*, unsigned threads, unsigned flags);  // torch's own GOMP_parallel
} host;

Registry& registry = *new Registry;  // its owners must not be destroyed after torch
std::mutex one_launch;
std::atomic<uint64_t> launches;

constexpr int kSignals[] = {SIGSEGV, SIGBUS, SIGFPE};
struct sigaction earlier_actions[NSIG];

void on_signal(int number, siginfo_t* info, void* context) {
  if (current) stop_for(*current, Outcome::fault, number == SIGFPE ? "it divides an integer by zero" : "it makes a misaligned access, or overruns a local array or its stack");
  struct sigaction& earlier = earlier_actions[number];
  if (earlier.sa_flags & SA_SIGINFO) return earlier.sa_sigaction(number, info, context);
  sigaction(number, &earlier, nullptr);
  raise(number);
}

bool catch_signals() {
  struct sigaction action = {};
  action.sa_sigaction = on_signal;
  action.sa_flags = SA_SIGINFO | SA_NODEFER | SA_ONSTACK;  // the handler leaves by a switch, not by returning
  for (int number : kSignals) sigaction(number, &action, earlier_actions + number);
  return true;
}

uint64_t volume(dim3 size) { return uint64_t(size.x) * size.y * size.z; }

void work(void* given) {
  static thread_local std::unique_ptr<Worker> worker;
  Attempt& attempt = *static_cast<Attempt*>(given);
  if (!worker) worker.reset(new Worker());
  Outcome none = Outcome::done;
  if (!worker->start(attempt) && attempt.outcome.compare_exchange_strong(none, Outcome::fault))
    attempt.fault = "there is no memory for its threads' stacks";
  uint64_t blocks = volume(attempt.launch.grid), share = blocks / (16 * attempt.threads) + 1;
  for (uint64_t first; attempt.outcome == Outcome::done && (first = attempt.next_block.fetch_add(share)) < blocks;)
    for (uint64_t block = first; block < std::min(blocks, first + share) && attempt.outcome == Outcome::done; ++block)
      worker->run_block(attempt.order == Order::reversed ? blocks - 1 - block : block);
}

class Runner {
 public:
  explicit Runner(const Launch& launch) : launch_(launch), memory_(registry, launch) {}

  // True if it took lockstep. Blocks with atomics take turns, so that the same launch gives the same bits.
  bool run(int threads) {
    Outcome outcome = attempt(Order::checked, threads);
    if (outcome == Outcome::needs_one_thread) outcome = attempt(Order::checked, 1);
    if (outcome != Outcome::done) run_in_lockstep();  // a fault too may come of the threads' order
    if (memory_.used_what_was_not_given()) last_->warning = "reaches a tensor that it was not given, as an index out of bounds may";
    fputs(last_->printed.c_str(), stdout);
    if (!last_->printed.empty()) fflush(stdout);
    return outcome != Outcome::done;
  }
  const std::string& warning() const { return last_->warning; }

 private:
  Outcome attempt(Order order, int threads) {
    for (;;) {
      if (last_) memory_.undo();
      last_.reset(new Attempt{launch_, memory_, order, threads, shared_shift_});
      threads > 1 ? host.parallel(work, last_.get(), threads, 0) : work(last_.get());
      if (last_->outcome != Outcome::again && !memory_.missed_reads()) return last_->outcome;
    }
  }

  void run_in_lockstep() {
    auto digest_of = [&](Order order) {
      if (attempt(order, 1) == Outcome::done) return memory_.digest();
      std::string fault = last_->fault;
      if (order != Order::lockstep && attempt(Order::lockstep, 1) != Outcome::done) fault = last_->fault;
      refuse("failed: " + fault);
    };
    uint64_t other = digest_of(Order::reversed);
    bool agree = !last_->lost_an_update || digest_of(Order::unchecked) == other;
    agree &= digest_of(Order::lockstep) == other;
    if (!agree || (last_->blocks_update_one_item && !last_->used_atomics))
      refuse("has a race: its result depends on the order of its threads or blocks, or on a shuffle from an absent lane, "
             "and a GPU does not define those");
  }

  [[noreturn]] void refuse(const std::string& why) {
    memory_.undo();
    throw std::runtime_error(std::string("offroad: the CUDA kernel ") + launch_.name + " " + why);
  }

  const Launch& launch_;
  Memory memory_;
  unsigned shared_shift_ = 2;
  std::unique_ptr<Attempt> last_;
};

const char* why_invalid(const Launch& launch) {
  if (volume(launch.block) > kMostThreads || launch.block.z > 64) return "its block has more threads than CUDA allows";
  if (launch.grid.x >> 31 || launch.grid.y > 65535 || launch.grid.z > 65535) return "its grid is larger than CUDA allows";
  return launch.shared_bytes > kMostShared ? "it asks for more shared memory than a GPU of capability 8.0 has" : nullptr;
}

struct SourcePlace {
  const char* file;
  uint32_t line;
};

constexpr char kDiffers[] = ", where a CPU's result is not a GPU's";

std::string at_place(const void* data, const char* what) {
  auto* place = static_cast<const SourcePlace*>(data);
  return std::string(what) + " at " + (place->file ? place->file : "?") + ":" + std::to_string(place->line);
}

void fault_at(const void* data, const char* what, const char* more = "") {
  if (current) current->stop(Outcome::fault, at_place(data, what) + more);
}

void warn_at(const void* data, const char* what) {
  if (current && !current->attempt->has_warned && !current->attempt->has_warned.exchange(true)) current->attempt->warning = at_place(data, what);
}

}  // namespace

bool run(const Launch& launch) {
  if (current) fail("it launches another kernel, which is not supported");
  if (!volume(launch.grid) || !volume(launch.block)) return false;
  int threads = host.before ? call_python(host.before, "") : 1;
  if (const char* why = threads ? why_invalid(launch) : "a CUDA graph cannot capture it; turn the program's graphs off")
    throw std::runtime_error(std::string("offroad: the CUDA kernel ") + launch.name + " was not launched: " + why);
  auto start = std::chrono::steady_clock::now();
  bool was_in_lockstep;
  std::string warning;
  {
    std::lock_guard<std::mutex> lock(one_launch);
    [[maybe_unused]] static bool once = catch_signals();
    ++launches;
    Runner runner(launch);
    was_in_lockstep = runner.run(host.parallel && volume(launch.grid) > 1 ? threads : 1);
    warning = runner.warning();
  }
  if (host.after) call_python(host.after, "ydiy", launch.name, std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count(), int(was_in_lockstep), warning.c_str());
  return true;
}

void admit(const void* start, size_t bytes, size_t item_bytes, Owner* owner) { registry.admit(start, bytes, item_bytes, owner); }
uint64_t launch_count() { return launches; }

void* allocate(size_t bytes) {
  void* start = aligned_alloc(256, bytes / 256 * 256 + 256);
  if (start) registry.admit(memset(start, 0, bytes), std::max<size_t>(bytes, 1), 4, nullptr);
  return start;
}
bool release(void* start) { return registry.remove(start) && (free(start), true); }

Indirect& indirect(const void* kernel) {
  static std::mutex mutex;
  static std::map<const void*, Indirect> known;
  std::lock_guard<std::mutex> lock(mutex);
  return known[kernel];
}

unsigned coordinate(int which) noexcept {
  Worker* w = current;
  if (!w) return 0;
  const unsigned* vectors[] = {&w->thread->index.x, &w->block_index.x, &w->attempt->launch.block.x, &w->attempt->launch.grid.x};
  return vectors[which / 4][which % 4];
}
unsigned thread_rank() noexcept { return current->thread->rank; }
bool on_device() noexcept { return current; }
bool in_lockstep() noexcept { return current && current->is_lockstep; }
void* dynamic_shared() noexcept { return current ? current->shared->data + Shared::kGap : nullptr; }
void* static_shared(const void* key, size_t bytes) noexcept {
  if (!current) return nullptr;
  if (void* place = current->shared->find(key, bytes)) return place;
  fail("it declares more shared memory than a GPU has");
}

void enter(unsigned id) noexcept {
  Worker& w = *current;
  w.thread->place.push_back({uint64_t(w.attempt->order == Order::reversed ? ~id : id) << 32, 0});
  w.thread->has_moved = true;
}
void leave() noexcept {
  Thread& thread = *current->thread;
  thread.place.pop_back();
  ++thread.place.back().step, thread.has_moved = true;
}
void reach(unsigned statement) noexcept {
  Thread& thread = *current->thread;
  thread.place.back() = {thread.place.back().statement >> 32 << 32 | statement, 0}, thread.has_moved = true;
}

uint64_t meet(Meeting meeting, unsigned mask, uint64_t value, unsigned source) noexcept { return current->meet(meeting, mask, value, source); }
Votes barrier(bool vote) noexcept { return current->barrier(vote); }
unsigned active_lanes() noexcept {
  Worker& w = *current;
  if (w.attempt->order == Order::checked) w.stop(Outcome::conflict);  // only lockstep knows which lanes are together
  if (!w.is_lockstep) return 1u << w.thread->rank % 32;
  w.keep_step(true);
  return w.warp->active;
}

void atomically(void* address, size_t bytes, void* old, void (*change)(void*, const void*), const void* how) noexcept {
  OFFROAD_CHECK(atomic, address, bytes);
  if (current) current->attempt->used_atomics = true;
  alignas(16) char value[16];
  memcpy(old, address, bytes), memcpy(value, address, bytes);
  change(value, how);
  memcpy(address, value, bytes);
}

void fail(const char* what) {
  if (current) stop_for(*current, Outcome::fault, what);
  throw std::runtime_error(std::string("offroad: an extension failed: ") + what);
}

}  // namespace offroad

void* offroad_memcpy(void* to, const void* from, size_t bytes) noexcept {
  OFFROAD_CHECK(load, from, bytes);
  char small[64];  // other threads may write the source while this one waits to store
  if (bytes <= sizeof small) from = memcpy(small, from, bytes);
  OFFROAD_CHECK(store, to, bytes);
  return memmove(to, from, bytes);
}

void* offroad_memset(void* to, int value, size_t bytes) noexcept {
  OFFROAD_CHECK(store, to, bytes);
  return memset(to, value, bytes);
}

// Only what the last attempt prints is shown.
int offroad_printf(const char* format, ...) noexcept {
  char text[4096];
  va_list values;
  va_start(values, format);
  int length = vsnprintf(text, sizeof text, format, values);
  va_end(values);
  if (!offroad::current) return fputs(text, stdout), length;
  std::lock_guard<std::mutex> lock(offroad::current->attempt->mutex);
  offroad::current->attempt->printed += text;
  return length;
}

void offroad_assert_fail(const char* test, const char* file, unsigned line, const char*) {
  offroad::fail((std::string("the assertion `") + test + "` at " + file + ":" + std::to_string(line) + " is false").c_str());
}

extern "C" {
void __ubsan_handle_shift_out_of_bounds(void* data, void*, void*) { offroad::fault_at(data, "it shifts by a whole word or more", offroad::kDiffers); }
void __ubsan_handle_float_cast_overflow(void* data, void*) { offroad::fault_at(data, "it converts a number to an integer type that cannot hold it", offroad::kDiffers); }
void __ubsan_handle_builtin_unreachable(void* data) {
  offroad::fault_at(data, "it reaches __builtin_unreachable()");
  abort();
}
void __real___stack_chk_fail();
void __wrap___stack_chk_fail() { offroad::current ? offroad::fail("it writes past a local array") : __real___stack_chk_fail(); }
// An access past a whole object. Real kernels, such as BigVGAN's, read there and discard the value.
void __ubsan_handle_type_mismatch_v1(void* data, void*) {
  struct Mismatch { const char* file; uint32_t line, column; const void* type; uint8_t alignment, is_store; };
  if (static_cast<Mismatch*>(data)->is_store == 1) offroad::fault_at(data, "it writes past a local array or a variable");
  offroad::warn_at(data, "reads past a local array or a variable");
}
// An index outside one axis. Only a negative one is noted, since kernels reach a whole matrix through its first row.
void __ubsan_handle_out_of_bounds(void* data, uintptr_t index) {
  struct Type { uint16_t kind, bits; char name[1]; };
  struct Bounds { const char* file; uint32_t line, column; const Type *array, *index; };
  unsigned width = 1u << (static_cast<Bounds*>(data)->index->bits >> 1);
  if (width >= 32 && width <= 64 && index >> (width - 1) & 1) offroad::warn_at(data, "gives an array a negative index");
}

[[gnu::visibility("default")]] void offroad_connect(void* before, void* after, decltype(offroad::host.parallel) parallel) {
  offroad::host = {before, after, parallel};
}
}
