// A CSR matrix's rows, as the kernels share them out.
#pragma once

#include "common/base.h"

namespace gnnlayers {

// Rows longer than this are cut wherever a position is a multiple of it. A fine work list
// cuts them shorter, for a graph so small that its longest row would take most of a kernel's time.
constexpr int kChunkBits = 8, kChunk = 1 << kChunkBits, kFineChunkBits = 4;

// Positions [begin, end) of one row. `slot` says where a part of a split row leaves its partial
// result, and is -1 for a whole row. `row` is -1 in an unused item.
struct alignas(16) WorkItem {
  int32_t row = -1, begin = 0, end = 0, slot = -1;
};

// The slot of a split row's chunk in this block of positions, if the row begins in block `first`.
GNN_INLINE int slot_in(int block, int first) { return 2 * block + (block == first); }

struct Csr {
  int32_t* rowptr;  // [rows + 1]
  // CUDA only. First `rows + blocks()` chunks, long ones first; then, for each block of `chunk()`
  // positions, the split row that begins in it. The sizes need no look at the data.
  WorkItem* work;
  int rows;
  int positions;
  bool may_split;  // CUDA only: false if every row is known to be one chunk
  uint8_t chunk_bits = kChunkBits;

  GNN_INLINE int chunk() const { return 1 << chunk_bits; }
  GNN_INLINE int block_of(int position) const { return position >> chunk_bits; }
  GNN_INLINE int blocks() const { return block_of(positions - 1) + 1; }
  GNN_INLINE int64_t chunks() const { return int64_t{rows} + blocks(); }
};

// The first of `count` sorted keys that is not below `row`. Keys compare as unsigned, so a
// dropped edge's -1 lies behind every row.
GNN_INLINE int first_position(const int32_t* sorted, int count, int row) {
  int low = 0;
  for (int high = count; low < high;) {
    const int middle = low + (high - low) / 2;
    if (static_cast<unsigned>(sorted[middle]) < static_cast<unsigned>(row)) {
      low = middle + 1;
    } else {
      high = middle;
    }
  }
  return low;
}

}  // namespace gnnlayers
