// The memory that a launch may use: who last touched each item, and what it held before the launch.
#pragma once
#include <link.h>

#include <algorithm>
#include <atomic>
#include <cstdlib>
#include <cstring>
#include <map>
#include <memory>
#include <mutex>
#include <vector>

#include "offroad/core.h"

namespace offroad {

// Who made an access, and when. From the top: atomic (1 bit), block (23), the block's clock (29), thread (11).
using Tag = uint64_t;
constexpr Tag kAtomic = Tag(1) << 63, kBlockBits = ((Tag(1) << 23) - 1) << 40, kWhoBits = 2047;
constexpr Tag kClockBits = ((Tag(1) << 29) - 1) << 11, kTick = 1 << 11;
constexpr Tag kLanesOfWarp = 1024, kSeveralWarps = 2047;  // in place of a thread; the first has the warp added

inline Tag tag_of_block(uint64_t block) { return (block % ((1 << 23) - 2) + 1) << 40; }
inline Tag warp_of(Tag tag) { return tag & kLanesOfWarp ? tag & (kLanesOfWarp - 1) : (tag & kWhoBits) >> 5; }

// One tag that stands for two accesses.
inline Tag joined(Tag earlier, Tag now) {
  if ((earlier ^ now) & kBlockBits) return kBlockBits | kSeveralWarps;
  return (now & ~kWhoBits) | (warp_of(earlier) == warp_of(now) ? kLanesOfWarp + warp_of(now) : kSeveralWarps);
}

struct Cell {
  Tag writer, reader;
};

constexpr uintptr_t kChunkBytes = 4096;

struct Chunk {
  char before[kChunkBytes];
  Cell* cells() { return reinterpret_cast<Cell*>(this + 1); }
};

// Reads are only recorded in regions that the launch writes, so weights cost no memory.
struct Region {
  uintptr_t start = 0, bytes = 0;
  unsigned shift = 2, next_shift = 2;  // a cell covers 1 << shift bytes
  bool is_constant = false, was_read_unwatched = false;
  bool is_buffer = false, is_used = false;  // a buffer is a tensor's, or cudaMalloc's
  Chunk** chunks = nullptr;                 // set once it is watched

  size_t chunk_count() const { return (start + bytes - 1) / kChunkBytes - start / kChunkBytes + 1; }
  uintptr_t chunk_start(size_t index) const { return (start / kChunkBytes + index) * kChunkBytes; }

  bool watch() {
    auto fresh = static_cast<Chunk**>(calloc(chunk_count(), sizeof(Chunk*)));
    Chunk** none = nullptr;
    if (fresh && !__atomic_compare_exchange_n(&chunks, &none, fresh, false, __ATOMIC_ACQ_REL, __ATOMIC_ACQUIRE)) free(fresh);
    return fresh;
  }

  // Null if memory has run out.
  Cell* cell(uintptr_t address) {
    size_t index = address / kChunkBytes - start / kChunkBytes;
    Chunk* chunk = __atomic_load_n(chunks + index, __ATOMIC_ACQUIRE);
    if (!chunk && !(chunk = add_chunk(index))) return nullptr;
    return chunk->cells() + (address % kChunkBytes >> shift);
  }

  [[gnu::noinline]] Chunk* add_chunk(size_t index) {
    auto fresh = static_cast<Chunk*>(calloc(1, sizeof(Chunk) + sizeof(Cell) * (kChunkBytes >> shift)));
    if (!fresh) return nullptr;
    uintptr_t from = std::max(start, chunk_start(index)), to = std::min(start + bytes, chunk_start(index + 1));
    memcpy(fresh->before + from % kChunkBytes, reinterpret_cast<void*>(from), to - from);
    Chunk* other = nullptr;
    if (__atomic_compare_exchange_n(chunks + index, &other, fresh, false, __ATOMIC_ACQ_REL, __ATOMIC_ACQUIRE)) return fresh;
    free(fresh);
    return other;
  }

  template <class Visit>
  void each_written_byte(Visit visit) {
    for (size_t index = 0; chunks && index < chunk_count(); ++index)
      for (size_t offset = 0; chunks[index] && offset < kChunkBytes; ++offset)
        if (Tag writer = chunks[index]->cells()[offset >> shift].writer)
          visit(reinterpret_cast<char*>(chunk_start(index) + offset), chunks[index]->before[offset], writer);
  }

  void forget() {
    for (size_t index = 0; chunks && index < chunk_count(); ++index) free(chunks[index]), chunks[index] = nullptr;
    shift = next_shift, was_read_unwatched = is_used = false;
  }
};

class Registry {
 public:
  void admit(const void* start, size_t bytes, size_t item_bytes, Owner* owner) {
    std::lock_guard<std::mutex> lock(mutex_);
    entries_[{uintptr_t(start), bytes}] = {item_bytes >= 4 ? 2u : item_bytes >= 2 ? 1u : 0u, std::shared_ptr<Owner>(owner)};
    if (entries_.size() > 2 * living_ + 64) prune();
  }

  // Only what has no owner, as cudaMalloc's has not.
  bool remove(const void* start) {
    std::lock_guard<std::mutex> lock(mutex_);
    for (auto at = entries_.lower_bound({uintptr_t(start), 0}); at != entries_.end() && at->first.first == uintptr_t(start); ++at)
      if (!at->second.owner) return entries_.erase(at), true;
    return false;
  }

  // In order of address. Storages that overlap become one region.
  std::vector<Region> regions() {
    std::lock_guard<std::mutex> lock(mutex_);
    prune();
    std::vector<Region> found;
    for (auto& [range, entry] : entries_) {
      if (found.empty() || range.first >= found.back().start + found.back().bytes)
        found.push_back({range.first, range.second, entry.shift, entry.shift, false, false, true});
      found.back().bytes = std::max(found.back().bytes, range.first + range.second - found.back().start);
    }
    return found;
  }

 private:
  struct Entry {
    unsigned shift;
    std::shared_ptr<Owner> owner;
  };

  void prune() {
    for (auto at = entries_.begin(); at != entries_.end();) {
      auto [start, bytes] = at->first;
      Owner* owner = at->second.owner.get();
      at = bytes && (!owner || owner->holds(reinterpret_cast<void*>(start), bytes)) ? std::next(at) : entries_.erase(at);
    }
    living_ = entries_.size();
  }

  std::mutex mutex_;
  std::map<std::pair<uintptr_t, size_t>, Entry> entries_;
  size_t living_ = 0;
};

// This library's own segments, which hold __device__ variables and constants.
inline const std::vector<Region>& own_segments() {
  static std::vector<Region> found;
  auto visit = [](dl_phdr_info* library, size_t, void*) -> int {
    bool is_ours = false;
    found.clear();
    for (auto* header = library->dlpi_phdr; header != library->dlpi_phdr + library->dlpi_phnum; ++header) {
      if (header->p_type != PT_LOAD) continue;
      found.push_back({library->dlpi_addr + header->p_vaddr, header->p_memsz, 2, 2, !(header->p_flags & PF_W)});
      is_ours |= uintptr_t(&found) - found.back().start < found.back().bytes;
    }
    return is_ours;
  };
  if (found.empty()) dl_iterate_phdr(visit, nullptr);
  return found;
}

class Memory {
 public:
  Memory(Registry& registry, const Launch& launch) : regions_(registry.regions()) {
    regions_.insert(regions_.end(), own_segments().begin(), own_segments().end());
    regions_.push_back({uintptr_t(launch.closure), launch.closure_bytes, 2, 2, true});
    std::sort(regions_.begin(), regions_.end(), [](auto& a, auto& b) { return a.start < b.start; });
  }
  ~Memory() {
    for (Region& region : regions_) region.forget(), free(region.chunks);
  }

  // The last region that starts at or before this address.
  Region* before(uintptr_t address) {
    auto after = std::upper_bound(regions_.begin(), regions_.end(), address, [](uintptr_t a, auto& b) { return a < b.start; });
    return after == regions_.begin() ? nullptr : &after[-1];
  }
  Region* after(uintptr_t address) {
    Region* next = before(address) ? before(address) + 1 : regions_.data();
    return next == regions_.data() + regions_.size() ? nullptr : next;
  }

  bool missed_reads() const {
    return std::any_of(regions_.begin(), regions_.end(), [](auto& each) { return each.chunks && each.was_read_unwatched; });
  }

  // Whether the launch used a buffer to which nothing that it read points: no argument, variable or table.
  bool used_what_was_not_given() {
    std::vector<Region*> used, missing;
    for (Region& region : regions_)
      if (region.is_used) used.push_back(&region);
    std::copy_if(used.begin(), used.end(), std::back_inserter(missing), [](Region* each) { return each->is_buffer; });
    std::sort(used.begin(), used.end(), [](Region* a, Region* b) { return a->bytes < b->bytes; });
    std::stable_partition(used.begin(), used.end(), [](Region* each) { return !each->is_buffer; });
    for (Region* holder : used)
      for (uintptr_t at = (holder->start + 7) & -8, word; at + 8 <= holder->start + holder->bytes && !missing.empty(); at += 8) {
        memcpy(&word, reinterpret_cast<void*>(at), 8);
        Region *below = before(word), *above = after(word);
        bool is_inside = below && word - below->start < below->bytes;
        // A pointer may have been moved out of its buffer, as for indices that start at one.
        if (below && word - below->start < below->bytes + kMostBias) std::erase(missing, below);
        if (above && !is_inside && above->start - word < kMostBias) std::erase(missing, above);
      }
    return !missing.empty();
  }

  void undo() {
    for (Region& region : regions_) {
      region.each_written_byte([](char* byte, char before, Tag) { *byte = before; });
      region.forget();
    }
  }

  // Of all that the launch changed. What atomics leave may depend on their order on a GPU too, so it is left out.
  uint64_t digest() {
    uint64_t sum = 0;
    for (Region& region : regions_)
      region.each_written_byte([&](char* byte, char before, Tag writer) {
        if (*byte == before || writer & kAtomic) return;
        uint64_t mixed = (uintptr_t(byte) << 8 | uint8_t(*byte)) * 0x9e3779b97f4a7c15;
        mixed = (mixed ^ mixed >> 32) * 0xbf58476d1ce4e5b9;
        sum += mixed ^ mixed >> 29;
      });
    return sum;
  }

 private:
  static constexpr uintptr_t kMostBias = 1 << 24;
  std::vector<Region> regions_;
};

// A block's shared memory. Variables get their places as they are first used, with gaps between them.
struct Shared {
  static constexpr size_t kBytes = 512 << 10, kGap = 256;

  alignas(256) char data[kBytes];
  bool is_valid[kBytes];
  Cell cells[kBytes];
  size_t used;
  unsigned shift, count;
  struct {
    const void* key;
    char* place;
  } variables[kBytes / kGap];

  void start_launch(size_t dynamic_bytes, unsigned cell_shift) {
    memset(is_valid, 0, used);
    used = kGap, count = 0, shift = cell_shift;
    add(dynamic_bytes);
  }
  void start_block() { clear(kGap); }

  char* find(const void* key, size_t bytes) {
    for (unsigned i = 0; i < count; ++i)
      if (variables[i].key == key) return variables[i].place;
    if (used + bytes + 2 * kGap > kBytes) return nullptr;
    variables[count] = {key, add(bytes)};
    return variables[count++].place;
  }

 private:
  char* add(size_t bytes) {
    size_t start = used;
    memset(is_valid + start, 1, bytes);
    used += (bytes + 2 * kGap - 1) / kGap * kGap;
    clear(start);
    return data + start;
  }
  void clear(size_t from) {
    memset(data + from, 0, used - from);
    memset(cells + (from >> shift), 0, sizeof(Cell) * ((used - from) >> shift));
  }
};

}  // namespace offroad
