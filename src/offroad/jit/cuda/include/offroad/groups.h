// Cooperative groups: a block, its tiles within a warp, and the grid's ranks.
#pragma once

namespace cooperative_groups {

struct thread_block {
  static void sync() { __syncthreads(); }
  static unsigned thread_rank() { return offroad::thread_rank(); }
  static dim3 group_index() { return offroad::blockIdx(); }
  static dim3 thread_index() { return offroad::threadIdx(); }
  static dim3 dim_threads() { return offroad::blockDim(); }
  static dim3 group_dim() { return dim_threads(); }
  static unsigned num_threads() { return dim_threads().x * dim_threads().y * dim_threads().z; }
  static unsigned size() { return num_threads(); }
};
inline thread_block this_thread_block() { return {}; }

struct grid_group {
  static void sync() { offroad::fail("it synchronizes the whole grid, which is not supported"); }
  static dim3 dim_blocks() { return offroad::gridDim(); }
  static dim3 block_index() { return offroad::blockIdx(); }
  static unsigned long long num_blocks() { return 1ull * dim_blocks().x * dim_blocks().y * dim_blocks().z; }
  static unsigned long long block_rank() { return (1ull * block_index().z * dim_blocks().y + block_index().y) * dim_blocks().x + block_index().x; }
  static unsigned long long thread_rank() { return block_rank() * thread_block::size() + thread_block::thread_rank(); }
  static unsigned long long num_threads() { return num_blocks() * thread_block::size(); }
  static unsigned long long size() { return num_threads(); }
};
inline grid_group this_grid() { return {}; }

template <unsigned Size, class Parent = void>
struct thread_block_tile {
  static_assert(Size <= 32 && !(Size & (Size - 1)), "offroad's tiles are powers of two within a warp");
  unsigned parent_rank, parent_size;

  operator thread_block_tile<Size>() const requires(!std::is_void_v<Parent>) { return {parent_rank, parent_size}; }
  static constexpr unsigned size() { return Size; }
  static constexpr unsigned num_threads() { return Size; }
  static unsigned thread_rank() { return offroad::lane() % Size; }
  unsigned meta_group_rank() const { return parent_rank / Size; }
  unsigned meta_group_size() const { return (parent_size + Size - 1) / Size; }
  static unsigned mask() { return ~0u >> (32 - Size) << (offroad::lane() - thread_rank()); }
  static void sync() { __syncwarp(mask()); }
  template <class T> static T shfl(T value, unsigned from) { return __shfl_sync(mask(), value, from, Size); }
  template <class T> static T shfl_up(T value, unsigned by) { return __shfl_up_sync(mask(), value, by, Size); }
  template <class T> static T shfl_down(T value, unsigned by) { return __shfl_down_sync(mask(), value, by, Size); }
  template <class T> static T shfl_xor(T value, unsigned by) { return __shfl_xor_sync(mask(), value, by, Size); }
  static int any(int vote) { return __any_sync(mask(), vote); }
  static int all(int vote) { return __all_sync(mask(), vote); }
  static unsigned ballot(int vote) { return __ballot_sync(mask(), vote) >> (offroad::lane() - thread_rank()); }
};

// A block or a tile, for functions that take either.
struct thread_group {
  unsigned mask, count;  // a block has no mask
  thread_group(thread_block block) : mask(0), count(block.size()) {}
  template <unsigned Size, class Parent>
  thread_group(thread_block_tile<Size, Parent> tile) : mask(tile.mask()), count(Size) {}
  void sync() const { mask ? __syncwarp(mask) : __syncthreads(); }
  unsigned thread_rank() const { return offroad::thread_rank() % count; }
  unsigned size() const { return count; }
  unsigned num_threads() const { return count; }
};

template <unsigned Size, class Parent>
thread_block_tile<Size, Parent> tiled_partition(const Parent& parent) { return {parent.thread_rank(), parent.size()}; }
inline thread_block_tile<1> this_thread() { return {thread_block::thread_rank(), thread_block::size()}; }
template <class Group> void sync(const Group& group) { group.sync(); }

template <class T> struct plus { T operator()(T a, T b) const { return a + b; } };
template <class T> struct less { T operator()(T a, T b) const { return b < a ? b : a; } };
template <class T> struct greater { T operator()(T a, T b) const { return a < b ? b : a; } };
template <class T> struct bit_and { T operator()(T a, T b) const { return a & b; } };
template <class T> struct bit_or { T operator()(T a, T b) const { return a | b; } };
template <class T> struct bit_xor { T operator()(T a, T b) const { return a ^ b; } };

template <class Tile, class T, class Op>
T reduce(const Tile& tile, T value, Op op) {
  for (unsigned by = Tile::size() / 2; by; by /= 2) value = op(value, tile.shfl_xor(value, by));
  return value;
}
template <class Tile, class T, class Op = plus<T>>
T inclusive_scan(const Tile& tile, T value, Op op = {}) {
  for (unsigned by = 1; by < Tile::size(); by *= 2)
    if (T earlier = tile.shfl_up(value, by); tile.thread_rank() >= by) value = op(earlier, value);
  return value;
}
template <class Tile, class T, class Op = plus<T>>
T exclusive_scan(const Tile& tile, T value, Op op = {}) {
  T earlier = tile.shfl_up(inclusive_scan(tile, value, op), 1);
  return tile.thread_rank() ? earlier : T{};
}

}  // namespace cooperative_groups
