// Cuts an attention call into tasks and runs them.
#include <algorithm>
#include <vector>

#include "attention/problem.h"
#include "threads.h"

namespace offroad::attention {
namespace {

// How keys are split depends on the sequence alone, never on the thread count or the rest of
// the batch, so a sequence gives the same bits in any company.
constexpr Index kSplitKeys = 512, kMostSplits = 64, kMostSplitRows = 128;
constexpr Index kAppendTokens = 64, kShortKeys = 32;

Index split_size(Index rows, Index keys) {
  if (rows > kMostSplitRows) return greater(keys, 1);
  return round_up(greater(keys, 1), kSplitKeys * kMostSplits) / kMostSplits;
}

Index count_splits(Index rows, Index keys) { return greater(1, ceil_div(keys, split_size(rows, keys))); }

// In multiply-adds for one head, with an allowance for loading a row and for reading a key.
double cost(const Problem& p, Index rows, Index keys) { return double(rows + 2) * (keys + 8) * (p.dim + p.dim_v); }

struct Merge {
  Task whole;
  Index splits;
};

struct Plan {
  std::vector<Task> tasks;
  std::vector<Merge> merges;
};

// Adds a sequence's tasks, aiming at `grain` of work in each. Returns the next free partial.
float* add_tasks(Plan& plan, const Problem& p, const Kernels& kernels, Index b, int threads, double grain, float* partials) {
  const Sequence& s = p.sequences[b];
  const Index rows = s.q_len * p.group;
  const Range keys = visible(p, s, Range{0, rows});
  const Index size = split_size(rows, length(keys)), splits = count_splits(rows, length(keys));
  const double head_cost = cost(p, rows, lesser(size, length(keys)));
  const Index parts = Index(std::min(head_cost * p.kv_heads / grain + (splits > 1 ? 0.5 : 0.99), 1e9));

  // Small heads stay together, which reads token-major tensors more nearly in address order.
  const Index heads_each = ceil_div(p.kv_heads, clamp(parts, 1, p.kv_heads));
  Index rows_each = rows;
  if (rows > kDecodeRows && splits == 1) {
    // Each tile stages the keys anew, so there are none of less than a panel unless threads would idle.
    const Index most = p.batch * p.kv_heads < threads ? rows : greater(rows / kernels.panel_rows, 1);
    const Index tiles = greater(ceil_div(rows, kernels.tile_rows), lesser(ceil_div(parts, p.kv_heads), most));
    rows_each = round_up(ceil_div(rows, tiles), kernels.panel_rows);
  }

  const Index split_floats = splits > 1 ? p.kv_heads * rows * partial_width(p) : 0;
  for (Index head = 0; head < p.kv_heads; head += heads_each) {
    const Range heads{head, lesser(head + heads_each, p.kv_heads)};
    if (splits == 1) {
      // Late rows first: they see the most keys, so the threads finish on small tasks.
      for (Index row = (rows - 1) / rows_each * rows_each; row >= 0; row -= rows_each) {
        const Range tile{row, lesser(row + rows_each, rows)};
        plan.tasks.push_back({b, heads, tile, visible(p, s, tile), nullptr});
      }
      continue;
    }
    plan.merges.push_back({{b, heads, {0, rows}, keys, partials}, splits});
    for (Index i = 0; i < splits; ++i) {
      const Range part{keys.begin + i * size, lesser(keys.begin + (i + 1) * size, keys.end)};
      plan.tasks.push_back({b, heads, {0, rows}, part, partials + i * split_floats});
    }
  }
  return partials + splits * split_floats;
}

void append(const Problem& p, const Kernels& kernels, int threads, char* scratch, size_t scratch_each) {
  Index tokens = 0, longest = 0;
  for (Index b = 0; b < p.batch; ++b) {
    tokens += p.sequences[b].new_len;
    longest = greater(longest, p.sequences[b].new_len);
  }
  const Index pieces = ceil_div(longest, kAppendTokens);
  threads = threads_for(2.0 * tokens * p.kv_heads * (p.dim + p.dim_v), threads);
  parallel_for(p.batch * pieces, threads, [&](Index item, int thread) {
    const Sequence& s = p.sequences[item / pieces];
    const Index first = item % pieces * kAppendTokens;
    kernels.append(p, s, {first, lesser(first + kAppendTokens, s.new_len)}, scratch + thread * scratch_each);
  });
}

// A step of many short sequences: each thread appends to a run of them, and then attends to the same run,
// so that their lines stay in its cache.
void run_in_shares(const Problem& p, const Kernels& kernels, int threads, double work, char* scratch, size_t scratch_each) {
  const auto whole = [&](Index b) {
    const Range rows{0, p.sequences[b].q_len * p.group};
    return Task{b, {0, p.kv_heads}, rows, length(rows) ? visible(p, p.sequences[b], rows) : Range{}, nullptr};
  };
  std::vector<Index> edges(threads + 1, p.batch);
  double done = 0;
  for (Index b = 0, share = 0; b < p.batch; ++b) {
    for (; share < threads && done * threads >= work * share; ++share) edges[share] = b;
    if (const Task task = whole(b); length(task.rows)) done += p.kv_heads * cost(p, length(task.rows), length(task.keys));
  }
  const auto each = [&](auto step) {
    parallel_for(threads, threads, [&](Index share, int thread) {
      for (Index b = edges[share]; b < edges[share + 1]; ++b) step(b, scratch + thread * scratch_each);
    });
  };
  if (p.k_new.data) each([&](Index b, char* own) { kernels.append(p, p.sequences[b], {0, p.sequences[b].new_len}, own); });
  each([&](Index b, char* own) {
    if (p.sequences[b].q_len > 0) kernels.attend(p, whole(b), own);
  });
}

}  // namespace

void run(const Problem& p, const Kernels& kernels, int threads) {
  double work = 0;
  Index most_rows = 0, most_keys = 0, partial_floats = 0;
  for (Index b = 0; b < p.batch; ++b) {
    const Sequence& s = p.sequences[b];
    const Index rows = s.q_len * p.group;
    if (rows == 0) continue;
    const Index keys = length(visible(p, s, Range{0, rows})), splits = count_splits(rows, keys);
    work += p.kv_heads * cost(p, rows, keys);
    most_rows = greater(most_rows, rows), most_keys = greater(most_keys, keys);
    if (splits > 1) partial_floats += splits * p.kv_heads * rows * partial_width(p);
  }
  threads = threads_for(work, threads);

  const size_t scratch_each = kernels.scratch_bytes(p, most_rows);
  const Scratch scratch(threads * scratch_each + partial_floats * sizeof(float));
  const auto scratch_of = [&](int thread) { return scratch.data() + thread * scratch_each; };

  if (most_rows <= kDecodeRows && most_keys <= kShortKeys && (threads == 1 || p.batch >= 4 * threads))
    return run_in_shares(p, kernels, threads, work, scratch.data(), scratch_each);

  // One task a thread for a small call; for a large one, several, to even out the finish.
  const double grain = threads == 1 ? work : std::max(work / (4 * threads), std::min(work / threads, 1e6));
  Plan plan;
  float* partials = reinterpret_cast<float*>(scratch_of(threads));
  for (Index b = 0; b < p.batch; ++b)
    if (p.sequences[b].q_len > 0) partials = add_tasks(plan, p, kernels, b, threads, grain, partials);

  append(p, kernels, threads, scratch.data(), scratch_each);
  parallel_for(plan.tasks.size(), threads,
               [&](Index i, int thread) { kernels.attend(p, plan.tasks[i], scratch_of(thread)); });
  parallel_for(plan.merges.size(), threads_for(16.0 * partial_floats, threads), [&](Index i, int thread) {
    kernels.merge(p, plan.merges[i].whole, plan.merges[i].splits, scratch_of(thread));
  });
}

}  // namespace offroad::attention
