// The group kernel: CUB's radix sort, then offsets and the work list. Nothing here syncs.
#include <cub/device/device_radix_sort.cuh>

#include "common/kernels.h"
#include "cuda/runtime.cuh"

namespace gnnlayers {
namespace cuda {
namespace {

constexpr int kRankBits = 8;

__global__ void count_up(int32_t* out, int count) {
  const int64_t i = thread_index();
  if (i < count) out[i] = i;
}

__global__ void find_offsets(const int32_t* sorted, Grouping grouping) {
  const int64_t group = thread_index();
  if (group > grouping.groups) return;
  grouping.offsets[group] = first_position(sorted, grouping.positions, group);
}

// The chunk of `group` that begins at `begin`. A split group has at most one chunk that begins
// inside a block and one at its start, and no other split group does, which names their slots.
__device__ WorkItem chunk_at(const Grouping& grouping, int group, int begin, bool first) {
  const int end = grouping.offsets[group + 1], block = begin / kChunk;
  if (end - grouping.offsets[group] <= kChunk) return {group, begin, end, -1};
  return {group, begin, begin + lesser(end - begin, kChunk - begin % kChunk), 2 * block + first};
}

// Chunks that run side by side should be about equally long, and long ones should start first.
// Short ones are only sorted within windows, since their indices and results then share cache
// lines.
__device__ int rank_of(int length, int64_t item, int64_t items) {
  constexpr int kStep = 4, kShort = 32;
  constexpr int kLongRanks = (kChunk - kShort) / kStep, kShortRanks = kShort / kStep;
  constexpr int kWindows = ((1 << kRankBits) - kLongRanks) / kShortRanks, kLeastWindow = 2048;
  if (length > kShort) return (kChunk - length) / kStep;
  const int window = item / greater<int64_t>(divide_up(items, kWindows), kLeastWindow);
  return kLongRanks + window * kShortRanks + (kShort - greater(length, 1)) / kStep;
}

// A thread owns either a group's first chunk, or a block of positions: the later chunk that begins
// at its start, and the split group that begins in it.
__global__ void cut_chunks(const int32_t* sorted, Grouping grouping, WorkItem* chunks,
                           int32_t* ranks) {
  const int64_t i = thread_index();
  if (i >= grouping.chunks()) return;
  constexpr WorkItem kUnused{-1, 0, 0, -1};
  const auto split_group_at = [&](int position) {
    const int group = guarded_row(sorted, position, grouping.groups);
    if (group < 0) return kUnused;
    const WorkItem whole{group, grouping.offsets[group], grouping.offsets[group + 1], -1};
    return whole.end - whole.begin > kChunk ? whole : kUnused;
  };

  WorkItem chunk = kUnused;
  if (i < grouping.groups) {
    chunk = chunk_at(grouping, i, grouping.offsets[i], true);
  } else {
    const int start = (i - grouping.groups) * kChunk;
    const WorkItem before = split_group_at(start);
    if (before.group >= 0 && before.begin < start) {
      chunk = chunk_at(grouping, before.group, start, false);
    }
    const WorkItem after = split_group_at(start + lesser(kChunk, grouping.positions - start) - 1);
    grouping.work[i + grouping.blocks()] = after.begin >= start ? after : kUnused;
  }
  chunks[i] = chunk;
  ranks[i] = rank_of(chunk.end - chunk.begin, i, grouping.chunks());
}

template <class Key, class Value>
void sort_pairs(const Key* keys, Key* sorted_keys, const Value* values, Value* sorted_values,
                int count, int bits, const Context& context) {
  size_t bytes = 0;
  const auto run = [&](void* workspace) {
    check(cub::DeviceRadixSort::SortPairs(workspace, bytes, keys, sorted_keys, values,
                                          sorted_values, count, 0, bits, stream_of(context)));
  };
  run(nullptr);
  run(context.allocate(bytes));
}

}  // namespace
}  // namespace cuda

void sort(const SortArgs& args, const Context& context) {
  using namespace cuda;
  enter(context);
  if (args.count == 0) return;
  int32_t* positions = context.workspace<int32_t>(args.count);
  launch(count_up, threads_for(args.count), context, positions, args.count);
  const auto run = [&](auto* sorted) {
    sort_pairs(static_cast<decltype(sorted)>(const_cast<void*>(args.keys)), sorted, positions,
               args.order, args.count, args.bits, context);
  };
  args.wide ? run(static_cast<int64_t*>(args.sorted)) : run(static_cast<int32_t*>(args.sorted));
}

void segment(const int32_t* sorted, const Grouping& grouping, const Context& context) {
  using namespace cuda;
  enter(context);
  launch(find_offsets, threads_for(int64_t{grouping.groups} + 1), context, sorted, grouping);
  const int64_t count = grouping.chunks();
  if (count == 0) return;
  auto* chunks = static_cast<WorkItem*>(context.allocate(count * (sizeof(WorkItem) + 8)));
  auto* ranks = reinterpret_cast<int32_t*>(chunks + count);
  launch(cut_chunks, threads_for(count), context, sorted, grouping, chunks, ranks);
  sort_pairs(ranks, ranks + count, chunks, grouping.work, count, kRankBits, context);
}

}  // namespace gnnlayers
