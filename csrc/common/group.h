// Arguments of the group kernel, and the grouping that it makes.
#pragma once

#include "common/base.h"

namespace gnnlayers {

// Groups longer than this are cut wherever a position is a multiple of it.
constexpr int kChunk = 256;

// Positions [begin, end) of one group. `slot` says where a part of a split group leaves its partial
// result, and is -1 for a whole group. `group` is -1 in an unused item.
struct alignas(16) WorkItem {
  int32_t group, begin, end, slot;
};

struct Grouping {
  int32_t* offsets;  // [groups + 1]
  // CUDA only. First `groups + blocks()` chunks, long ones first; then, for each block of kChunk
  // positions, the split group that begins in it. The sizes need no look at the data.
  WorkItem* work;
  int groups;
  int positions;

  GNN_INLINE int blocks() const { return divide_up(positions, kChunk); }
  GNN_INLINE int64_t chunks() const { return int64_t{groups} + blocks(); }
};

// The first of `count` sorted keys that is not below `group`. Keys compare as unsigned, so a
// dropped edge's -1 lies behind every group.
GNN_INLINE int first_position(const int32_t* sorted, int count, int group) {
  int low = 0;
  for (int high = count; low < high;) {
    const int middle = low + (high - low) / 2;
    if (static_cast<unsigned>(sorted[middle]) < static_cast<unsigned>(group)) {
      low = middle + 1;
    } else {
      high = middle;
    }
  }
  return low;
}

// An index in [-1, groups), and what a stable sort makes of it. Without `order`, the index is
// sorted already.
struct GroupSide {
  int32_t *index, *keys, *order;
  int32_t *other, *sorted_other;  // another index to put in that order; may be null
  Grouping grouping;

  // So many low bits of -1 are more than any group's.
  int bits() const { return 32 - __builtin_clz(grouping.groups | 1); }
};

constexpr int kMostSides = 2;

// The sides are alike in their positions, and in which pointers are null.
struct GroupArgs {
  GroupSide sides[kMostSides];
  int count;
};

}  // namespace gnnlayers
