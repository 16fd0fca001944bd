// Checks each load and store of a kernel. The calls come from GCC's -fsanitize=thread.
#pragma once
#include "block.h"

namespace offroad {

enum class Access { load, store, atomic };

// Whether a GPU too must make that access before this thread's next.
inline bool precedes(const Worker& w, Tag earlier) {
  if (!earlier) return true;
  if ((earlier ^ w.tag) & kBlockBits) return false;
  Tag clock = earlier & kClockBits;
  return clock < w.since || !((earlier ^ w.tag) & kWhoBits) || (clock < w.warp->since && warp_of(earlier) == warp_of(w.tag));
}

[[noreturn, gnu::noinline]] inline void stop_for(Worker& w, Outcome why, const char* fault = "") { w.stop(why, fault); }

// As in `total += x`, by several threads at once.
[[gnu::noinline]] inline void notice_lost_update(Worker& w, Tag writer, uintptr_t address) {
  if (writer & kAtomic || !std::count(w.thread->last_reads, w.thread->last_reads + 4, address)) return;
  if ((writer ^ w.tag) & kBlockBits) w.attempt->blocks_update_one_item = true;
  else if (!((writer ^ w.tag) & kClockBits)) w.attempt->lost_an_update = true;
}

template <Access access>
[[gnu::always_inline]] inline void record(Worker& w, Cell& cell, uintptr_t address) {
  bool follows_writer = precedes(w, cell.writer), follows_reader = precedes(w, cell.reader);
  bool is_safe = access == Access::load ? follows_writer : follows_reader && (follows_writer || (access == Access::atomic && cell.writer & kAtomic));
  if (!is_safe) {
    if (w.attempt->order == Order::checked) stop_for(w, Outcome::conflict);
    if (access == Access::store && !follows_writer && w.is_lockstep) notice_lost_update(w, cell.writer, address);
  }
  if (access == Access::load) cell.reader = follows_reader ? w.tag : joined(cell.reader, w.tag);
  if (access == Access::store) cell.writer = w.tag;
  if (access == Access::atomic) cell.writer = kAtomic | (follows_writer ? w.tag : joined(cell.writer, w.tag));
}

[[noreturn, gnu::noinline]] inline void stray(Worker& w, Access access, uintptr_t address, size_t bytes, const char* where) {
  std::string text = std::string(access == Access::load ? "it reads " : "it writes ") + std::to_string(bytes) + " bytes ";
  Region *below = w.attempt->memory.before(address), *above = w.attempt->memory.after(address);
  Region* near = below && address - below->start < below->bytes + 4096 ? below : above && above->start - address <= 4096 ? above : nullptr;
  if (below && above && near == below && address >= below->start + below->bytes && above->start - address < address - below->start - below->bytes) near = above;
  if (where) text += where;
  else if (address < 4096) text += "through a null pointer";
  else if (near) text += "out of bounds, at offset " + std::to_string(intptr_t(address - near->start)) + " of a buffer of " + std::to_string(near->bytes);
  else text += "out of bounds: the address is in no living tensor whose pointer the extension has taken";
  w.stop(Outcome::fault, text);
}

[[gnu::noinline]] inline void keep_step(Worker& w, Access access, uintptr_t address) {
  w.keep_step(access != Access::load);
  if (access == Access::load) w.thread->last_reads[w.thread->read_count++ % 4] = address;
}

inline unsigned shift_for(uintptr_t address, size_t bytes) { return __builtin_ctzll(address | bytes); }

template <Access access>
[[gnu::noinline]] void check_shared(Worker& w, uintptr_t address, size_t bytes) {
  Shared& shared = *w.shared;
  size_t offset = address - uintptr_t(shared.data);
  if (bytes > Shared::kBytes - offset || !shared.is_valid[offset] || !shared.is_valid[offset + bytes - 1])
    stray(w, access, address, bytes, "out of bounds in shared memory");
  if (shift_for(address, bytes) < shared.shift) w.attempt->shared_shift = shift_for(address, bytes), stop_for(w, Outcome::again);
  if (w.is_lockstep) keep_step(w, access, address);
  for (size_t at = offset >> shared.shift, end = (offset + bytes) >> shared.shift; at < end; ++at) record<access>(w, shared.cells[at], address);
}

template <Access access>
[[gnu::noinline]] void check_global(Worker& w, uintptr_t address, size_t bytes, Region*& region) {
  if (address - region->start >= region->bytes) {
    Region* found = w.attempt->memory.before(address);
    if (!found || address - found->start >= found->bytes) stray(w, access, address, bytes, nullptr);
    region = found, found->is_used = true;
  }
  Region& r = *region;
  if (bytes > r.start + r.bytes - address) stray(w, access, address, bytes, nullptr);
  if (!__atomic_load_n(&r.chunks, __ATOMIC_ACQUIRE)) {
    if (access == Access::load) return void(r.was_read_unwatched = true);
    if (r.is_constant) stray(w, access, address, bytes, "to constant memory");
    if (!r.watch()) stop_for(w, Outcome::fault, "there is no memory left to check it");
    if (r.was_read_unwatched) stop_for(w, Outcome::again);
  }
  if (shift_for(address, bytes) < r.shift) r.next_shift = shift_for(address, bytes), stop_for(w, Outcome::again);
  if (access == Access::atomic && w.attempt->threads > 1) stop_for(w, Outcome::needs_one_thread);
  if (w.is_lockstep) keep_step(w, access, address);
  for (uintptr_t at = address; at < address + bytes; at += 1 << r.shift) {
    Cell* cell = r.cell(at);
    if (!cell) stop_for(w, Outcome::fault, "there is no memory left to check it");
    record<access>(w, *cell, address);
  }
}

constexpr unsigned kMostRepeats = 1 << 25;

template <Access access>
[[gnu::always_inline]] inline void check(const void* pointer, size_t bytes, const void* instruction) {
  Worker* w = current;
  uintptr_t address = uintptr_t(pointer);
  if (!w || address - w->stack < kStackBytes || !bytes) return;
  if (address != w->last_address) w->last_address = address, w->repeats = 0;
  else if (++w->repeats > kMostRepeats) stop_for(*w, Outcome::fault, "it waits in a loop for another thread or block, which is not supported");
  if (address - uintptr_t(w->shared) < Shared::kBytes) return check_shared<access>(*w, address, bytes);
  Region*& region = w->recent[uintptr_t(instruction) / 4 % 256];
  uintptr_t offset = address - region->start;
  if (access == Access::load && offset < region->bytes && bytes <= region->bytes - offset && region->was_read_unwatched) return;
  check_global<access>(*w, address, bytes, region);
}

}  // namespace offroad

#define OFFROAD_CHECK(access, address, bytes) \
  offroad::check<offroad::Access::access>(address, bytes, __builtin_return_address(0))
#define OFFROAD_HOOKS(bytes)                                                              \
  void __tsan_read##bytes(void* at) { OFFROAD_CHECK(load, at, bytes); }                   \
  void __tsan_write##bytes(void* at) { OFFROAD_CHECK(store, at, bytes); }                 \
  void __tsan_unaligned_read##bytes(void* at) { OFFROAD_CHECK(load, at, bytes); }         \
  void __tsan_unaligned_write##bytes(void* at) { OFFROAD_CHECK(store, at, bytes); }

// The instrumentation also turns the host code's own atomics into calls.
#define OFFROAD_UPDATE(bits, name, builtin)                                            \
  uint##bits##_t __tsan_atomic##bits##_##name(uint##bits##_t* at, uint##bits##_t value, int) { \
    return OFFROAD_CHECK(atomic, at, bits / 8), builtin(at, value, __ATOMIC_SEQ_CST);  \
  }
#define OFFROAD_SWAP(bits, name)                                                                                     \
  bool __tsan_atomic##bits##_##name(uint##bits##_t* at, uint##bits##_t* expected, uint##bits##_t value, int, int) { \
    OFFROAD_CHECK(atomic, at, bits / 8);                                                                             \
    return __atomic_compare_exchange_n(at, expected, value, false, __ATOMIC_SEQ_CST, __ATOMIC_SEQ_CST);              \
  }
#define OFFROAD_ATOMICS(bits)                                                              \
  uint##bits##_t __tsan_atomic##bits##_load(uint##bits##_t* at, int) {                     \
    return OFFROAD_CHECK(load, at, bits / 8), __atomic_load_n(at, __ATOMIC_SEQ_CST);       \
  }                                                                                        \
  void __tsan_atomic##bits##_store(uint##bits##_t* at, uint##bits##_t value, int) {        \
    OFFROAD_CHECK(atomic, at, bits / 8), __atomic_store_n(at, value, __ATOMIC_SEQ_CST);    \
  }                                                                                        \
  OFFROAD_UPDATE(bits, exchange, __atomic_exchange_n)                                      \
  OFFROAD_UPDATE(bits, fetch_add, __atomic_fetch_add)                                      \
  OFFROAD_UPDATE(bits, fetch_sub, __atomic_fetch_sub)                                      \
  OFFROAD_UPDATE(bits, fetch_and, __atomic_fetch_and)                                      \
  OFFROAD_UPDATE(bits, fetch_or, __atomic_fetch_or)                                        \
  OFFROAD_UPDATE(bits, fetch_xor, __atomic_fetch_xor)                                      \
  OFFROAD_SWAP(bits, compare_exchange_strong)                                              \
  OFFROAD_SWAP(bits, compare_exchange_weak)

extern "C" {
OFFROAD_HOOKS(1) OFFROAD_HOOKS(2) OFFROAD_HOOKS(4) OFFROAD_HOOKS(8) OFFROAD_HOOKS(16)
OFFROAD_ATOMICS(8) OFFROAD_ATOMICS(16) OFFROAD_ATOMICS(32) OFFROAD_ATOMICS(64)
void __tsan_read_range(void* at, size_t bytes) { OFFROAD_CHECK(load, at, bytes); }
void __tsan_write_range(void* at, size_t bytes) { OFFROAD_CHECK(store, at, bytes); }
void __tsan_vptr_update(void* at, void*) { OFFROAD_CHECK(store, at, sizeof(void*)); }
void __tsan_atomic_thread_fence(int) { __atomic_thread_fence(__ATOMIC_SEQ_CST); }
void __tsan_atomic_signal_fence(int) {}
void __tsan_func_entry(void*) {}
void __tsan_func_exit(void*) {}
void __tsan_init() {}
}
