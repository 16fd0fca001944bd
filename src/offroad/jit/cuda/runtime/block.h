// Runs one block's threads, as fibers of one CPU thread.
#pragma once
#include <string>

#include "fibers.h"
#include "memory.h"

namespace offroad {

enum class Order {
  checked,    // each thread runs until it must wait, and the first conflict ends the attempt
  unchecked,  // the same, whatever the conflicts
  lockstep,   // all the block's threads take each access in the program's order
  reversed,   // the same, with all that a GPU leaves open decided the other way
};

enum class Outcome { done, again, needs_one_thread, conflict, fault };

// One try at a launch. Whatever it wrote can be undone.
struct Attempt {
  const Launch& launch;
  Memory& memory;
  Order order;
  int threads;
  unsigned& shared_shift;
  std::atomic<uint64_t> next_block{0};
  std::atomic<Outcome> outcome{Outcome::done};
  bool used_atomics = false, lost_an_update = false, blocks_update_one_item = false;
  std::mutex mutex;
  std::string fault, printed, warning;
  std::atomic<bool> has_warned{false};

  bool is_lockstep() const { return order >= Order::lockstep; }
};

// One open scope of a thread: a call, a branch or a turn of a loop.
struct Level {
  uint64_t statement;  // the scope's id, and the statement in it
  uint64_t step;       // within that statement: twice the stores so far, and the scopes since the last
};
constexpr uint64_t kStoreStep = uint64_t(1) << 32;

struct Thread {
  char* stack;
  void* saved;
  unsigned rank;
  uint3 index;
  // At a meeting of its warp.
  Meeting meeting;
  unsigned mask, source;
  uint64_t value, result;
  // In lockstep.
  std::vector<Level> place;
  bool has_moved;
  uintptr_t last_reads[4];
  unsigned read_count;
};

inline int compare(const std::vector<Level>& a, const std::vector<Level>& b) {
  for (size_t i = 0, common = std::min(a.size(), b.size()); i < common; ++i) {
    if (a[i].statement != b[i].statement) return a[i].statement < b[i].statement ? -1 : 1;
    if (a[i].step != b[i].step) return a[i].step < b[i].step ? -1 : 1;
  }
  return int(a.size()) - int(b.size());
}

struct Warp {
  unsigned live, ready, meeting, active;  // masks of lanes
  Tag since;                              // the clock when all its lanes last met
};

#define OFFROAD_EACH_LANE(lane, mask) \
  for (unsigned rest = (mask), lane; rest && (lane = __builtin_ctz(rest), true); rest &= rest - 1)

struct Worker;
inline thread_local Worker* current = nullptr;  // null in host code

struct Worker {
  // Of the running thread.
  uintptr_t stack;
  Tag tag;
  Thread* thread;
  Warp* warp;

  uintptr_t last_address;
  unsigned repeats;
  Tag block_tag, clock, since;  // `since` is the clock at the last barrier
  uint3 block_index;
  bool is_lockstep, has_stopped;
  Attempt* attempt;
  void* scheduler;
  unsigned warp_count;
  Votes votes, last_votes;
  Region* recent[256];  // by the instruction that makes the access
  std::unique_ptr<Shared, void (*)(void*)> shared_allocation{nullptr, [](void* at) { munmap(at, sizeof(Shared)); }};
  Shared* shared;
  Warp warps[kMostThreads / 32];
  Thread threads[kMostThreads];
  std::vector<Thread*> batch;
  Stacks stacks;

  bool start(Attempt& next) {
    if (!shared) {
      void* got = mmap(nullptr, sizeof(Shared), PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
      if (got == MAP_FAILED) return false;
      shared_allocation.reset(shared = static_cast<Shared*>(got));
    }
    static Region nowhere;
    attempt = &next, is_lockstep = next.is_lockstep(), has_stopped = false;
    std::fill(std::begin(recent), std::end(recent), &nowhere);
    shared->start_launch(next.launch.shared_bytes, next.shared_shift);
    dim3 size = next.launch.block;
    for (unsigned rank = 0; rank < thread_count(); ++rank)
      threads[rank].rank = rank, threads[rank].index = {rank % size.x, rank / size.x % size.y, rank / size.x / size.y};
    warp_count = (thread_count() + 31) / 32;
    return stacks.reserve();
  }

  unsigned thread_count() const { return attempt->launch.block.x * attempt->launch.block.y * attempt->launch.block.z; }

  void run_block(uint64_t number) {
    dim3 grid = attempt->launch.grid;
    block_index = {unsigned(number % grid.x), unsigned(number / grid.x % grid.y), unsigned(number / grid.x / grid.y)};
    block_tag = tag_of_block(number), clock = since = 0, repeats = 0, votes = {};
    shared->start_block();
    stacks.free_all();
    for (unsigned w = 0; w < warp_count; ++w) {
      unsigned lanes = ~0u >> (32 - std::min(32u, thread_count() - 32 * w));
      warps[w] = {lanes, lanes, 0, 0, 0};
    }
    for (Thread* each = threads; each != threads + thread_count(); ++each) {
      each->stack = nullptr;
      if (is_lockstep) each->place.assign(1, {}), each->has_moved = true, memset(each->last_reads, 0, sizeof each->last_reads);
    }
    do is_lockstep ? run_in_lockstep() : run_warp_by_warp();
    while (!has_stopped && release());
  }

  // The rest of this is called from a fiber.

  void pause() { offroad_switch(&thread->saved, scheduler); }

  [[noreturn]] void stop(Outcome why, const std::string& fault = {}) {
    Outcome none = Outcome::done;
    if (attempt->outcome.compare_exchange_strong(none, why) && why == Outcome::fault)
      attempt->fault = fault + ", in thread " + text(thread->index) + " of block " + text(block_index);
    has_stopped = true;
    pause();
    __builtin_unreachable();
  }

  // Lets each thread that is earlier in the program catch up.
  void keep_step(bool is_store) {
    if (is_store) thread->place.back().step = (thread->place.back().step / kStoreStep + 1) * kStoreStep;
    if (is_store || thread->has_moved) warp->ready |= lane_bit(), pause();
    if (is_store) thread->place.back().step += kStoreStep;
    thread->has_moved = is_store;
  }

  uint64_t meet(Meeting meeting, unsigned mask, uint64_t value, unsigned source) {
    thread->meeting = meeting, thread->mask = mask | lane_bit(), thread->value = value, thread->source = source;
    warp->meeting |= lane_bit();
    if (!(thread->mask & warp->live & ~warp->meeting)) conclude(*warp, thread->mask, false);
    pause();
    thread->has_moved = true;
    return thread->result;
  }

  Votes barrier(bool vote) {
    votes.yes += vote, ++votes.all;
    pause();
    thread->has_moved = true;
    return last_votes;
  }

 private:
  static std::string text(uint3 at) {
    return "(" + std::to_string(at.x) + ", " + std::to_string(at.y) + ", " + std::to_string(at.z) + ")";
  }
  unsigned lane_bit() const { return 1u << thread->rank % 32; }

  static void enter_thread() {
    Worker& self = *current;
    self.attempt->launch.body(self.attempt->launch.closure);
    self.warp->live &= ~self.lane_bit();
    self.stacks.give_back(self.thread->stack);
    self.pause();
  }

  void resume(Thread& next) {
    if (!next.stack) next.saved = Stacks::prepared(next.stack = stacks.take(), enter_thread);
    thread = &next, warp = warps + next.rank / 32, stack = uintptr_t(next.stack), tag = block_tag | clock | next.rank;
    warp->ready &= ~lane_bit();
    current = this;
    offroad_switch(&scheduler, next.saved);
    current = nullptr;
  }

  void run_warp_by_warp() {
    for (unsigned w = 0; w < warp_count; ++w)
      while (warps[w].ready && !has_stopped) resume(threads[32 * w + __builtin_ctz(warps[w].ready)]), notice_exit();
  }

  void run_in_lockstep() {
    while (!has_stopped) {
      batch.clear();
      for (unsigned w = 0; w < warp_count; ++w) {
        warps[w].active = 0;
        OFFROAD_EACH_LANE(lane, warps[w].ready) {
          Thread& each = threads[32 * w + lane];
          int order = batch.empty() ? 0 : compare(each.place, batch[0]->place);
          if (order < 0) batch.clear();
          if (order <= 0) batch.push_back(&each);
        }
      }
      if (batch.empty()) return;
      if (attempt->order == Order::reversed) std::reverse(batch.begin(), batch.end());
      for (Thread* each : batch) warps[each->rank / 32].active |= 1u << each->rank % 32;
      tick();
      for (Thread* each : batch)
        if (!has_stopped) resume(*each), notice_exit();
    }
  }

  Tag tick() { return clock = std::min(clock + kTick, kClockBits); }

  // The lane that has just left may be the last that a meeting waited for.
  void notice_exit() {
    if (warp->live & lane_bit()) return;
    OFFROAD_EACH_LANE(lane, warp->meeting) {
      unsigned mask = lanes_of(*warp)[lane].mask;
      if (warp->meeting >> lane & 1 && !(mask & warp->live & ~warp->meeting)) conclude(*warp, mask, false);
    }
  }

  Thread* lanes_of(Warp& which) { return threads + 32 * (&which - warps); }

  void conclude(Warp& which, unsigned mask, bool without_the_absent) {
    Thread* lanes = lanes_of(which);
    unsigned present = 0, yes = 0;
    OFFROAD_EACH_LANE(lane, which.meeting & mask) {
      if (!((lanes[lane].mask ^ mask) & which.live)) present |= 1u << lane, yes |= unsigned(lanes[lane].value != 0) << lane;
    }
    if (present != (mask & which.live) && !without_the_absent) return;
    OFFROAD_EACH_LANE(lane, present) {
      Thread& each = lanes[lane];
      if (each.meeting == Meeting::ballot) {
        each.result = yes;
      } else if (each.meeting == Meeting::match) {
        each.result = 0;
        OFFROAD_EACH_LANE(other, present) each.result |= unsigned(lanes[other].value == each.value) << other;
      } else if (present >> each.source & 1) {
        each.result = lanes[each.source].value;
      } else {  // CUDA leaves this value undefined, so the two runs in lockstep must show that it is not used
        each.result = attempt->order == Order::reversed ? 0x4d4d4d4d4d4d4d4d : 0;
        Outcome none = Outcome::done;
        if (attempt->order == Order::checked) attempt->outcome.compare_exchange_strong(none, Outcome::conflict);
      }
    }
    which.meeting &= ~present, which.ready |= present;
    if (present == which.live) which.since = tick();
  }

  // Called when no thread can run. False once all have finished.
  bool release() {
    for (Warp* each = warps; each != warps + warp_count; ++each)
      if (each->meeting) return conclude(*each, lanes_of(*each)[__builtin_ctz(each->meeting)].mask, true), true;
    for (Warp* each = warps; each != warps + warp_count; ++each) each->ready = each->live;
    since = tick(), last_votes = votes, votes = {};
    return last_votes.all;
  }
};

}  // namespace offroad
