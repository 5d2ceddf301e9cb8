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
  int32_t* perm;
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

}  // namespace gnnlayers
