// The group kernel. Few positions are sorted by counting, in one pass, and many go through the
// radix sort.
#include <algorithm>

#include "common/kernels.h"
#include "cpu/parallel.h"

namespace gnnlayers {
namespace {

constexpr int kPositionsPerTask = 1 << 15;
constexpr int kCachedPositions = 1 << 17;  // whose scattered writes stay in the second cache

void count_side(const GroupSide& side) {
  const auto [offsets, _, groups, positions] = side.grouping;
  const auto group_at = [&, groups = groups](int i) {
    return lesser<unsigned>(side.index[i], groups);
  };
  std::fill_n(offsets, groups + 1, 0);
  for (int i = 0; i < positions; ++i) ++offsets[group_at(i)];
  for (int group = 0; group < groups; ++group) offsets[group + 1] += offsets[group];
  for (int i = positions; i--;) {
    const int place = --offsets[group_at(i)];
    side.keys[place] = side.index[i], side.order[place] = i;
    if (side.other) side.sorted_other[place] = side.other[i];
  }
}

void sort_side(const GroupSide& side, const Context& context) {
  const Grouping& grouping = side.grouping;
  const int64_t positions = grouping.positions, bounds = int64_t{grouping.groups} + 1;
  if (side.order) {
    sort({side.index, false, side.bits(), grouping.positions, side.keys, side.order}, context);
  }
  const int32_t* keys = side.order ? side.keys : side.index;
  const int tasks = cpu::task_count(bounds + positions, kPositionsPerTask, context.threads);
  cpu::parallel_for(tasks, context.threads, [&](int64_t task) {
    const uint32_t first = bounds * task / tasks, last = bounds * (task + 1) / tasks;
    int position = first_position(keys, positions, first);
    for (uint32_t group = first; group < last; ++group) {
      while (position < positions && static_cast<uint32_t>(keys[position]) < group) ++position;
      grouping.offsets[group] = position;
    }
    if (!side.other) return;
    for (int64_t i = positions * task / tasks, end = positions * (task + 1) / tasks; i < end; ++i) {
      side.sorted_other[i] = side.other[side.order[i]];
    }
  });
}

}  // namespace

void group(const GroupArgs& args, const Context& context) {
  const GroupSide* sides = args.sides;
  const int positions = sides->grouping.positions;
  if (sides->order && positions <= kCachedPositions) {
    const int threads = positions < kPositionsPerTask ? 1 : context.threads;
    return cpu::parallel_for(args.count, threads, [&](int64_t i) { count_side(sides[i]); });
  }
  for (int i = 0; i < args.count; ++i) sort_side(sides[i], context);
}

}  // namespace gnnlayers
