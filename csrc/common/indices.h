// Arguments of the small jobs on index vectors.
#pragma once

#include "common/base.h"

namespace gnnlayers {

// A stable sort by the keys' low `bits` bits; with all bits, by their signed value.
struct SortArgs {
  const void* keys;
  bool wide;  // int64 keys, else int32
  int bits;
  int count;
  void* sorted;
  int32_t* order;
};

struct CopiedIndex {
  const void* data;
  bool wide;  // int64, else int32
  int64_t stride;
  int32_t* copy;

  GNN_INLINE int64_t operator[](int64_t i) const {
    return wide ? static_cast<const int64_t*>(data)[i * stride]
                : static_cast<const int32_t*>(data)[i * stride];
  }
};

// How many rows an index needs. A negative one needs more than there can be.
GNN_INLINE unsigned end_of(int64_t index) { return lesser<uint64_t>(index, INT32_MAX) + 1; }

// Copies indices of one length to int32, and waits for the largest `end_of` in each.
struct CopyArgs {
  static constexpr int kMostIndices = 3;

  CopiedIndex indices[kMostIndices];
  int count, length;
  unsigned* ends;  // on the host, and zero before
};

// A bijection that spreads each input bit over the word, so one changed word always shows.
GNN_INLINE uint64_t mix(uint64_t word, uint64_t position) {
  word = (word + position * 0x9e3779b97f4a7c15) * 0xbf58476d1ce4e5b9;
  word = (word ^ (word >> 32)) * 0x94d049bb133111eb;
  return word ^ (word >> 29);
}

// Waits for the sum of the mixed words, which depends on every byte and on its position.
struct ChecksumArgs {
  const void* data;
  int64_t bytes;
  uint64_t* result;  // on the host
};

// The edges with their loops dropped, and then loops at the first nodes, `count` in all.
struct LoopArgs {
  const int32_t *source, *target;
  int32_t *new_source, *new_target;
  int edges, count;

  GNN_INLINE void write(int i) const {
    const bool dropped = i < edges && source[i] == target[i];
    new_source[i] = i >= edges ? i - edges : dropped ? -1 : source[i];
    new_target[i] = i >= edges ? i - edges : dropped ? -1 : target[i];
  }
};

}  // namespace gnnlayers
