// The common parts of cub, for a warp and a block. cub_device.h has those that the host calls.
#pragma once
#include "cub_device.h"

#define CUB_VERSION 200301
#define CUB_PTX_ARCH 800
#define CUB_PTX_WARP_THREADS 32
#define CUB_WARP_THREADS(...) 32
#define CUB_MIN(a, b) ((b) < (a) ? (b) : (a))
#define CUB_MAX(a, b) ((b) > (a) ? (b) : (a))

namespace cub {

enum BlockLoadAlgorithm { BLOCK_LOAD_DIRECT, BLOCK_LOAD_STRIPED, BLOCK_LOAD_VECTORIZE, BLOCK_LOAD_TRANSPOSE, BLOCK_LOAD_WARP_TRANSPOSE, BLOCK_LOAD_WARP_TRANSPOSE_TIMESLICED };
enum BlockStoreAlgorithm { BLOCK_STORE_DIRECT, BLOCK_STORE_STRIPED, BLOCK_STORE_VECTORIZE, BLOCK_STORE_TRANSPOSE, BLOCK_STORE_WARP_TRANSPOSE, BLOCK_STORE_WARP_TRANSPOSE_TIMESLICED };
enum BlockScanAlgorithm { BLOCK_SCAN_RAKING, BLOCK_SCAN_RAKING_MEMOIZE, BLOCK_SCAN_WARP_SCANS };
enum BlockReduceAlgorithm { BLOCK_REDUCE_RAKING_COMMUTATIVE_ONLY, BLOCK_REDUCE_RAKING, BLOCK_REDUCE_WARP_REDUCTIONS };

template <int N> struct Log2 { enum { VALUE = N > 1 ? 32 - __builtin_clz(N > 1 ? N - 1 : 1) : 0 }; };
template <class T>
struct Uninitialized {
  alignas(T) char bytes[sizeof(T)];
  T& Alias() { return reinterpret_cast<T&>(*this); }
};

inline void CTA_SYNC() { __syncthreads(); }
inline unsigned LaneId() { return offroad::lane(); }
inline int RowMajorTid(int, int, int) { return offroad::thread_rank(); }
template <int Lanes, int = 0>
unsigned WarpMask(unsigned warp) { return ~0u >> (32 - Lanes) << (Lanes & (Lanes - 1) ? 0 : warp * Lanes % 32); }
template <int Lanes, class T>
T ShuffleIndex(T value, int from, unsigned mask) { return __shfl_sync(mask, value, from, Lanes); }
template <int Lanes, class T>
T ShuffleUp(T value, int by, int first, unsigned mask) { return __shfl_sync(mask, value, int(LaneId() % Lanes) - by >= first ? LaneId() - by : LaneId()); }
template <int Lanes, class T>
T ShuffleDown(T value, int by, int last, unsigned mask) { return __shfl_sync(mask, value, int(LaneId() % Lanes) + by <= last ? LaneId() + by : LaneId()); }

// These keep shared memory of their own, so the caller's is not used.
struct Collective {
  struct alignas(16) TempStorage { char unused[16]; };
  Collective() = default;
  Collective(TempStorage&) {}
};

template <class T, int Lanes = 32, int = 0>
struct WarpReduce : Collective {
  static_assert(!(Lanes & (Lanes - 1)), "offroad's logical warps are powers of two");
  using Collective::Collective;
  template <class Op>
  T Reduce(T value, Op op, int valid = Lanes) {
    for (int by = 1; by < Lanes; by *= 2) {
      T later = __shfl_down_sync(WarpMask<Lanes>(LaneId() / Lanes), value, by, Lanes);
      if (int(LaneId() % Lanes) + by < valid) value = op(value, later);
    }
    return value;
  }
  T Sum(T value, int valid = Lanes) { return Reduce(value, cub::Sum(), valid); }
};

template <class T, int Lanes = 32, int = 0>
struct WarpScan : Collective {
  static_assert(!(Lanes & (Lanes - 1)), "offroad's logical warps are powers of two");
  using Collective::Collective;
  static unsigned mask() { return WarpMask<Lanes>(LaneId() / Lanes); }
  T Broadcast(T value, unsigned from) { return __shfl_sync(mask(), value, from, Lanes); }
  template <class Op>
  void InclusiveScan(T value, T& out, Op op) {
    for (unsigned by = 1; by < Lanes; by *= 2)
      if (T earlier = __shfl_up_sync(mask(), value, by, Lanes); LaneId() % Lanes >= by) value = op(earlier, value);
    out = value;
  }
  template <class Op>
  void InclusiveScan(T value, T& out, Op op, T& total) { InclusiveScan(value, out, op), total = Broadcast(out, Lanes - 1); }
  void InclusiveSum(T value, T& out) { InclusiveScan(value, out, Sum()); }
  void InclusiveSum(T value, T& out, T& total) { InclusiveScan(value, out, Sum(), total); }
  void ExclusiveSum(T value, T& out, T& total) {
    InclusiveSum(value, value, total);
    value = __shfl_up_sync(mask(), value, 1, Lanes);
    out = LaneId() % Lanes ? value : T{};
  }
  void ExclusiveSum(T value, T& out) {
    T total;
    ExclusiveSum(value, out, total);
  }
};

// Each thread's value, once all have given theirs. A barrier must follow before the next use.
template <class T, int Threads, class Owner>
T* gathered(T value) {
  T* all = offroad::shared<Uninitialized<T[Threads + 1]>, Owner>().Alias();
  all[offroad::thread_rank()] = value;
  __syncthreads();
  return all;
}

template <class T, int X, BlockReduceAlgorithm = BLOCK_REDUCE_WARP_REDUCTIONS, int Y = 1, int Z = 1, int = 0>
struct BlockReduce : Collective {
  using Collective::Collective;
  template <class Op>
  T Reduce(T value, Op op, int valid = X * Y * Z) {
    T* all = gathered<T, X * Y * Z, BlockReduce>(value);
    if (offroad::thread_rank() == 0) {  // as a tree, whose rounding is as small as cub's
      int count = std::min({valid, X * Y * Z, int(offroad::blockDim().x * offroad::blockDim().y * offroad::blockDim().z)});
      for (int by = 1; by < count; by *= 2)
        for (int i = 0; i + by < count; i += 2 * by) all[i] = op(all[i], all[i + by]);
      value = all[0];
    }
    __syncthreads();
    return value;
  }
  template <int N, class Op>
  T Reduce(T (&items)[N], Op op) { return Reduce(folded(items, op), op); }
  T Sum(T value, int valid = X * Y * Z) { return Reduce(value, cub::Sum(), valid); }
  template <int N>
  T Sum(T (&items)[N]) { return Reduce(items, cub::Sum()); }
};

template <class T, int X, BlockScanAlgorithm = BLOCK_SCAN_RAKING, int Y = 1, int Z = 1, int = 0>
struct BlockScan : Collective {
  using Collective::Collective;

  // `last` is where the block's total goes, or a function from that total to the block's prefix.
  template <class In, class Op, class... Last>
  void InclusiveScan(In&& in, auto& out, Op op, Last&... last) { scan<true>(in, out, op, (T*)nullptr, last...); }
  template <class In, class Op, class... Last> requires std::is_invocable_v<Op, T, T>
  void ExclusiveScan(In&& in, auto& out, T first, Op op, Last&... last) { scan<false>(in, out, op, &first, last...); }
  template <class In, class Op, class Prefix> requires std::is_invocable_v<Prefix, T>
  void ExclusiveScan(In&& in, auto& out, Op op, Prefix& prefix) { scan<false>(in, out, op, (T*)nullptr, prefix); }
  template <class In, class... Last>
  void InclusiveSum(In&& in, auto& out, Last&... last) { InclusiveScan(in, out, Sum(), last...); }
  template <class In, class... Last>
  void ExclusiveSum(In&& in, auto& out, Last&... last) { ExclusiveScan(in, out, T{}, Sum(), last...); }

 private:
  static constexpr int kThreads = X * Y * Z;

  template <bool inclusive, class In, class Op, class... Last>
  void scan(In& in, T& out, Op op, const T* first, Last&... last) {
    T items[1] = {T(in)};
    scan<inclusive>(items, items, op, first, last...);
    out = items[0];
  }

  template <bool inclusive, int N, class Op, class... Last>
  void scan(T (&in)[N], T (&out)[N], Op op, const T* first, Last&... last) {
    unsigned rank = offroad::thread_rank();
    T* all = gathered<T, kThreads, BlockScan>(folded(in, op));
    for (int i = 1; i < kThreads && rank == 0; ++i) all[i] = op(all[i - 1], all[i]);
    __syncthreads();
    T total = all[kThreads - 1], running = all[rank ? rank - 1 : 0], prefix = first ? *first : total;
    constexpr bool calls_back = (std::is_invocable_v<Last, T> || ...);
    if constexpr (calls_back) {  // the first warp calls it, and its first lane's answer counts
      if (rank < 32) prefix = (last(total), ...);
      if (rank == 0) all[kThreads] = prefix;
    } else {
      ((last = total), ...);
    }
    __syncthreads();
    if constexpr (calls_back) prefix = all[kThreads];
    bool has_prefix = calls_back || first;
    if (has_prefix) running = rank ? op(prefix, running) : prefix;
    for (int i = 0; i < N; ++i) {
      T next = has_prefix || rank || i ? T(op(running, in[i])) : in[i];
      out[i] = inclusive ? next : running;
      running = next;
    }
  }
};

// One item for each thread, in segments that at most a warp's lanes rake over.
template <class T, int Threads, int = 0>
struct BlockRakingLayout {
  enum {
    SHARED_ELEMENTS = Threads,
    SEGMENT_LENGTH = (Threads + 31) / 32,
    RAKING_THREADS = (Threads + SEGMENT_LENGTH - 1) / SEGMENT_LENGTH,
    UNGUARDED = Threads % RAKING_THREADS == 0,
  };
  struct alignas(16) TempStorage : Uninitialized<T[RAKING_THREADS * SEGMENT_LENGTH]> {};
  static T* PlacementPtr(TempStorage& storage, unsigned rank) { return storage.Alias() + rank; }
  static T* RakingPtr(TempStorage& storage, unsigned rank) { return storage.Alias() + rank * SEGMENT_LENGTH; }
};

template <int Threads, int Items>
int item_of(bool is_striped, int i) { return is_striped ? i * Threads + offroad::thread_rank() : offroad::thread_rank() * Items + i; }

template <class T, int X, int Items, BlockLoadAlgorithm How = BLOCK_LOAD_DIRECT, int Y = 1, int Z = 1, int = 0>
struct BlockLoad : Collective {
  using Collective::Collective;
  template <class From>
  void Load(From from, T (&items)[Items], int valid = INT_MAX) {
    for (int i = 0; i < Items; ++i)
      if (int at = item_of<X * Y * Z, Items>(How == BLOCK_LOAD_STRIPED, i); at < valid) items[i] = from[at];
  }
  template <class From, class Other>
  void Load(From from, T (&items)[Items], int valid, Other other) {
    for (T& item : items) item = other;
    Load(from, items, valid);
  }
};

template <class T, int X, int Items, BlockStoreAlgorithm How = BLOCK_STORE_DIRECT, int Y = 1, int Z = 1, int = 0>
struct BlockStore : Collective {
  using Collective::Collective;
  template <class To>
  void Store(To to, T (&items)[Items], int valid = INT_MAX) {
    for (int i = 0; i < Items; ++i)
      if (int at = item_of<X * Y * Z, Items>(How == BLOCK_STORE_STRIPED, i); at < valid) to[at] = items[i];
  }
};

template <class T, int X, int Items, bool = false, int Y = 1, int Z = 1, int = 0>
struct BlockExchange : Collective {
  using Collective::Collective;
  void BlockedToStriped(T (&in)[Items], T (&out)[Items]) { exchange(in, out, false); }
  void StripedToBlocked(T (&in)[Items], T (&out)[Items]) { exchange(in, out, true); }
  void BlockedToStriped(T (&items)[Items]) { exchange(items, items, false); }
  void StripedToBlocked(T (&items)[Items]) { exchange(items, items, true); }

 private:
  void exchange(T (&in)[Items], T (&out)[Items], bool from_striped) {
    T* all = offroad::shared<Uninitialized<T[X * Y * Z * Items]>, BlockExchange>().Alias();
    for (int i = 0; i < Items; ++i) all[item_of<X * Y * Z, Items>(from_striped, i)] = in[i];
    __syncthreads();
    for (int i = 0; i < Items; ++i) out[i] = all[item_of<X * Y * Z, Items>(!from_striped, i)];
    __syncthreads();
  }
};

}  // namespace cub
